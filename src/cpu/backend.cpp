#include "cpu/backend.h"

#include <algorithm>
#include <cstdint>

#include "cpu/jobs.h"
#include "plan/device_properties.h"
#include "plan/loss_jobs.h"

namespace octavo::cpu {
namespace {

void reset_counters(const CounterReset& reset) { std::fill_n(reset.counters, reset.count, 0U); }

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Machine& machine)
      : machine_(machine), properties_(with_multiprocessors(kCalibratedGpu, machine.threads)) {}

  const DeviceProperties& properties() const override { return properties_; }

  void fill(const View& out, float value) const override {
    for (std::int64_t batch = 0; batch < out.shape.batches; ++batch) {
      for (std::int64_t row = 0; row < out.shape.rows; ++row) {
        for (std::int64_t column = 0; column < out.shape.columns; ++column) {
          *out.at<float>(batch, row, column) = value;
        }
      }
    }
  }

  void find_amax(const AmaxJob& job) const override { cpu::find_amax(job, machine_); }

  void cast_rows(const RowCastJob& job) const override {
    reset_counters(job.reset);
    cpu::cast_rows(job, machine_);
  }

  void cast_tiles(const TileCastJob& job) const override {
    reset_counters(job.reset);
    cpu::cast_tiles(job, machine_);
  }

  void cast_strips(const StripCastJob& job) const override {
    find_amax({job.x, job.form.granularity, job.form.amax});
    cast_tiles({.x = job.x, .forms = {job.form}, .reset = job.reset});
  }

  void cast_normalized(const FusedRowJob<RowNorm>& job) const override {
    reset_counters(job.reset);
    cpu::cast_normalized(job, machine_);
  }

  void cast_gated(const FusedRowJob<GatedProduct>& job) const override {
    reset_counters(job.reset);
    cpu::cast_gated(job, machine_);
  }

  void cast_gathered(const FusedRowJob<GatheredRows>& job) const override {
    reset_counters(job.reset);
    cpu::cast_gathered(job, machine_);
  }

  void cast_gated_gradient(const GatedGradientJob& job) const override {
    reset_counters(job.reset);
    cpu::cast_gated_gradient(job, machine_);
  }

  void normalize(const NormJob& job) const override { cpu::normalize(job, machine_); }

  void recast_normalized(const NormRecastJob& job) const override {
    cpu::recast_normalized(job, machine_);
  }

  void find_norm_gradient(const NormGradientJob& job) const override {
    cpu::find_norm_gradient(job, machine_);
  }

  void sum_rows(const View& x, const View& out, const Groups& groups) const override {
    cpu::sum_rows(x, out, groups, machine_);
  }

  void copy_codes(const View& from, const View& to, const Groups& groups) const override {
    cpu::copy_codes(from, to, groups, machine_);
  }

  void scan_buckets(const BucketScanJob& job) const override { cpu::scan_buckets(job); }

  void dequantize(const DequantizeJob& job) const override { cpu::dequantize(job, machine_); }

  void convert(std::span<const ConvertJob> jobs) const override { cpu::convert(jobs, machine_); }
  void multiply_thin(std::span<const ThinProduct> products) const override {
    cpu::multiply_thin(products, machine_);
  }

  void multiply(const GemmJob& job) const override { cpu::multiply(job, machine_); }

  void find_token_losses(const TokenLossJob& job) const override {
    cpu::find_token_losses(job, machine_);
  }

  void cast_logit_gradient(const LogitGradientJob& job) const override {
    reset_counters(job.reset);
    cpu::cast_logit_gradient(job, machine_);
  }

  void sum_losses(const LossSumJob& job) const override { cpu::sum_losses(job); }

  void find_outliers(const FindOutliersJob& job) const override { cpu::find_outliers(job); }

  void add_outliers(const AddOutliersJob& job) const override { cpu::add_outliers(job, machine_); }

  void lay_out_groups(const GroupJob& job) const override { cpu::lay_out_groups(job); }

  void route(const RoutingJob& job) const override { cpu::route(job, machine_); }

  void sum_by_token(const TokenSumJob& job) const override { cpu::sum_by_token(job, machine_); }

  void sparsify(const SparsifyJob& job) const override {
    reset_counters(job.rows.reset);
    cpu::sparsify(job, machine_);
  }

  void cast_sparse_gradient(const SparseGradientJob& job) const override {
    reset_counters(job.rows.reset);
    cpu::cast_sparse_gradient(job, machine_);
  }

  void expand(const ExpandJob& job) const override { cpu::expand(job, machine_); }

  void measure_features(const FeatureJob& job) const override {
    cpu::measure_features(job, machine_);
  }

  void pick_densest(const DensestJob& job) const override { cpu::pick_densest(job); }

  void prune_tokens(const TokenPruneJob& job) const override { cpu::prune_tokens(job, machine_); }

  void order_tokens(const View& from, const View& to) const override {
    cpu::order_tokens(from, to, machine_);
  }

  void add_rows(const AddRowsJob& job) const override { cpu::add_rows(job, machine_); }

  void rotate_heads(const RotaryJob& job) const override { cpu::rotate_heads(job, machine_); }

  void find_rotary_gradient(const RotaryGradientJob& job) const override {
    cpu::find_rotary_gradient(job, machine_);
  }

  void step_adamw(const AdamWJob& job) const override { cpu::step_adamw(job, machine_); }

 private:
  Machine machine_;
  /// The CPU runs the plans of a GPU that has a multiprocessor for each thread.
  DeviceProperties properties_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(int threads) {
  const Kernels* avx2 = avx2_kernels();
  return make_backend(threads, avx2 != nullptr ? *avx2 : portable_kernels());
}

std::unique_ptr<Backend> make_backend(int threads, const Kernels& kernels) {
  return std::make_unique<CpuBackend>(Machine{kernels, std::max(threads, 1)});
}

}  // namespace octavo::cpu
