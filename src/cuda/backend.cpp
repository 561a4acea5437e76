#include "cuda/backend.h"

#include "cuda/jobs.h"
#include "cuda/portable_jobs.h"
#include "cuda/runtime/current_device.h"
#include "octavo/error.h"

namespace octavo::cuda {
namespace {

#ifdef OCTAVO_WITH_HOPPER
constexpr bool kIsBuiltForHopper = true;
#else
constexpr bool kIsBuiltForHopper = false;
#endif

class GpuBackend final : public Backend {
 public:
  GpuBackend(int device, cudaStream_t stream)
      : properties_(device_properties(device)), device_(device), stream_(stream) {}

  const DeviceProperties& properties() const override { return properties_; }

  void fill(const View& out, float value) const override { cuda::fill(out, value, stream_); }
  void find_amax(const AmaxJob& job) const override { cuda::find_amax(job, stream_); }
  void cast_rows(const RowCastJob& job) const override { cuda::cast_rows(job, stream_); }
  void cast_tiles(const TileCastJob& job) const override { cuda::cast_tiles(job, stream_); }
  void cast_strips(const StripCastJob& job) const override { cuda::cast_strips(job, stream_); }
  void cast_normalized(const FusedRowJob<RowNorm>& job) const override {
    cuda::cast_normalized(job, stream_);
  }
  void cast_gated(const FusedRowJob<GatedProduct>& job) const override {
    cuda::cast_gated(job, stream_);
  }
  void cast_gathered(const FusedRowJob<GatheredRows>& job) const override {
    cuda::cast_gathered(job, stream_);
  }
  void cast_gated_gradient(const GatedGradientJob& job) const override {
    if (!properties_.has_hopper_kernels) return cast_gated_gradient_portably(job, stream_);
    on_hopper([&](auto stream) { cuda::cast_gated_gradient(job, stream); });
  }
  void normalize(const NormJob& job) const override { cuda::normalize(job, stream_); }
  void recast_normalized(const NormRecastJob& job) const override {
    cuda::recast_normalized(job, stream_);
  }
  void find_norm_gradient(const NormGradientJob& job) const override {
    cuda::find_norm_gradient(job, stream_);
  }
  void sum_rows(const View& x, const View& out, const Groups& groups) const override {
    cuda::sum_rows(x, out, groups, stream_);
  }
  void copy_codes(const View& from, const View& to, const Groups& groups) const override {
    cuda::copy_codes(from, to, groups, stream_);
  }
  void scan_buckets(const BucketScanJob& job) const override { cuda::scan_buckets(job, stream_); }
  void dequantize(const DequantizeJob& job) const override { cuda::dequantize(job, stream_); }
  void convert(std::span<const ConvertJob> jobs) const override { cuda::convert(jobs, stream_); }
  void multiply_thin(std::span<const ThinProduct> products) const override {
    cuda::multiply_thin(products, stream_);
  }
  void multiply(const GemmJob& job) const override {
    if (!properties_.has_hopper_kernels && !job.is_sparse()) return multiply_portably(job, stream_);
    on_hopper([&](auto stream) { cuda::multiply(job, stream); });
  }
  void find_token_losses(const TokenLossJob& job) const override {
    cuda::find_token_losses(job, stream_);
  }
  void cast_logit_gradient(const LogitGradientJob& job) const override {
    cuda::cast_logit_gradient(job, stream_);
  }
  void sum_losses(const LossSumJob& job) const override { cuda::sum_losses(job, stream_); }
  void find_outliers(const FindOutliersJob& job) const override {
    cuda::find_outliers(job, stream_);
  }
  void add_outliers(const AddOutliersJob& job) const override {
    cuda::add_outliers(job, properties_.multiprocessors, stream_);
  }
  void lay_out_groups(const GroupJob& job) const override { cuda::lay_out_groups(job, stream_); }
  void route(const RoutingJob& job) const override { cuda::route(job, stream_); }
  void sum_by_token(const TokenSumJob& job) const override { cuda::sum_by_token(job, stream_); }
  void sparsify(const SparsifyJob& job) const override {
    on_hopper([&](auto stream) { cuda::sparsify(job, stream); });
  }
  void cast_sparse_gradient(const SparseGradientJob& job) const override {
    on_hopper([&](auto stream) { cuda::cast_sparse_gradient(job, stream); });
  }
  void expand(const ExpandJob& job) const override {
    on_hopper([&](auto stream) { cuda::expand(job, stream); });
  }
  void measure_features(const FeatureJob& job) const override {
    on_hopper([&](auto stream) { cuda::measure_features(job, stream); });
  }
  void pick_densest(const DensestJob& job) const override {
    on_hopper([&](auto stream) { cuda::pick_densest(job, stream); });
  }
  void prune_tokens(const TokenPruneJob& job) const override {
    on_hopper([&](auto stream) { cuda::prune_tokens(job, stream); });
  }
  void add_rows(const AddRowsJob& job) const override {
    on_hopper([&](auto stream) { cuda::add_rows(job, stream); });
  }
  void order_tokens(const View& from, const View& to) const override {
    on_hopper([&](auto stream) { cuda::order_tokens(from, to, stream); });
  }
  void rotate_heads(const RotaryJob& job) const override { cuda::rotate_heads(job, stream_); }
  void find_rotary_gradient(const RotaryGradientJob& job) const override {
    cuda::find_rotary_gradient(job, stream_);
  }
  void step_adamw(const AdamWJob& job) const override { cuda::step_adamw(job, stream_); }

 private:
  /// `enqueue` is generic, so that a build without Hopper's kernels never refers to them.
  template <typename Enqueue>
  void on_hopper([[maybe_unused]] const Enqueue& enqueue) const {
    if constexpr (kIsBuiltForHopper) {
      if (properties_.has_hopper_kernels) return enqueue(stream_);
    }
    throw DeviceError("octavo: this job has a kernel only for Hopper");
  }

  const DeviceProperties& properties_;
  CurrentDevice device_;
  cudaStream_t stream_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int device, void* stream) {
  return std::make_unique<GpuBackend>(device, static_cast<cudaStream_t>(stream));
}

}  // namespace octavo::cuda
