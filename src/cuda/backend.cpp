#include "cuda/backend.h"

#include "cuda/jobs.h"
#include "cuda/runtime/current_device.h"

namespace octavo::cuda {
namespace {

class HopperBackend final : public Backend {
 public:
  HopperBackend(int device, cudaStream_t stream)
      : multiprocessors_(count_hopper_multiprocessors(device)), device_(device), stream_(stream) {}

  int processors() const override { return multiprocessors_; }

  void fill(const View& out, float value) const override { cuda::fill(out, value, stream_); }
  void find_amax(const AmaxJob& job) const override { cuda::find_amax(job, stream_); }
  void cast_rows(const RowCastJob& job) const override { cuda::cast_rows(job, stream_); }
  void cast_tiles(const TileCastJob& job) const override { cuda::cast_tiles(job, stream_); }
  void cast_normalized(const FusedRowJob<RmsNorm>& job) const override {
    cuda::cast_normalized(job, stream_);
  }
  void cast_gated(const FusedRowJob<GatedProduct>& job) const override {
    cuda::cast_gated(job, stream_);
  }
  void cast_gated_gradient(const GatedGradientJob& job) const override {
    cuda::cast_gated_gradient(job, stream_);
  }
  void find_norm_gradient(const NormGradientJob& job) const override {
    cuda::find_norm_gradient(job, stream_);
  }
  void sum_rows(const View& x, const View& out) const override { cuda::sum_rows(x, out, stream_); }
  void copy_codes(const View& from, const View& to) const override {
    cuda::copy_codes(from, to, stream_);
  }
  void scan_buckets(const BucketScanJob& job) const override { cuda::scan_buckets(job, stream_); }
  void dequantize(const DequantizeJob& job) const override { cuda::dequantize(job, stream_); }
  void multiply(const GemmJob& job) const override { cuda::multiply(job, stream_); }

 private:
  int multiprocessors_;
  CurrentDevice device_;
  cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int device, void* stream) {
  return std::make_unique<HopperBackend>(device, static_cast<cudaStream_t>(stream));
}

}  // namespace octavo::cuda
