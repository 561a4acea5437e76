// The jobs that a device must implement. Arguments arrive checked, and no output is empty.
#pragma once

#include <span>

#include "plan/cast_jobs.h"
#include "plan/dequantize_job.h"
#include "plan/fused_jobs.h"
#include "plan/gemm_job.h"
#include "plan/outlier_jobs.h"
#include "plan/routing_jobs.h"
#include "plan/sparse_jobs.h"

namespace octavo {

// In plan/device_properties.h.
struct DeviceProperties;
// In plan/convert_job.h, plan/thin_jobs.h and plan/loss_jobs.h.
struct ConvertJob;
struct ThinProduct;
struct TokenLossJob;
struct LogitGradientJob;
struct LossSumJob;
// In plan/rotary_jobs.h.
struct RotaryJob;
struct RotaryGradientJob;
// In plan/adamw_job.h.
struct AdamWJob;

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual const DeviceProperties& properties() const = 0;

  /// Sets every element of `out`, which is float32 and has any strides.
  virtual void fill(const View& out, float value) const = 0;
  virtual void find_amax(const AmaxJob& job) const = 0;
  virtual void cast_rows(const RowCastJob& job) const = 0;
  virtual void cast_tiles(const TileCastJob& job) const = 0;
  virtual void cast_strips(const StripCastJob& job) const = 0;
  virtual void cast_normalized(const FusedRowJob<RowNorm>& job) const = 0;
  virtual void cast_gated(const FusedRowJob<GatedProduct>& job) const = 0;
  virtual void cast_gathered(const FusedRowJob<GatheredRows>& job) const = 0;
  virtual void cast_gated_gradient(const GatedGradientJob& job) const = 0;
  virtual void normalize(const NormJob& job) const = 0;
  virtual void recast_normalized(const NormRecastJob& job) const = 0;
  virtual void find_norm_gradient(const NormGradientJob& job) const = 0;
  /// Adds up the rows (maybe none) of a float32 matrix in a fixed order. `out` is [1, 1, columns].
  /// With groups, x has a row for each tile, and `out` a batch for each group.
  virtual void sum_rows(const View& x, const View& out, const Groups& groups) const = 0;
  /// Copies FP8 codes. `from` has any strides; `to` is row-major or column-major. With groups, `to`
  /// is padded with zeros, and rows in no group are skipped.
  virtual void copy_codes(const View& from, const View& to, const Groups& groups) const = 0;
  virtual void scan_buckets(const BucketScanJob& job) const = 0;
  virtual void dequantize(const DequantizeJob& job) const = 0;
  // In these two, no job reads another's result.
  virtual void convert(std::span<const ConvertJob> jobs) const = 0;
  virtual void multiply_thin(std::span<const ThinProduct> products) const = 0;
  virtual void multiply(const GemmJob& job) const = 0;
  virtual void find_token_losses(const TokenLossJob& job) const = 0;
  virtual void cast_logit_gradient(const LogitGradientJob& job) const = 0;
  virtual void sum_losses(const LossSumJob& job) const = 0;
  virtual void find_outliers(const FindOutliersJob& job) const = 0;
  virtual void add_outliers(const AddOutliersJob& job) const = 0;
  virtual void lay_out_groups(const GroupJob& job) const = 0;
  virtual void route(const RoutingJob& job) const = 0;
  virtual void sum_by_token(const TokenSumJob& job) const = 0;
  virtual void sparsify(const SparsifyJob& job) const = 0;
  virtual void cast_sparse_gradient(const SparseGradientJob& job) const = 0;
  virtual void expand(const ExpandJob& job) const = 0;
  virtual void measure_features(const FeatureJob& job) const = 0;
  virtual void pick_densest(const DensestJob& job) const = 0;
  virtual void prune_tokens(const TokenPruneJob& job) const = 0;
  /// Permutes rows: row p of `to`, which is column-major, gets the codes of the token at a
  /// TokenOrder's place p, or zeros. `from` has aligned rows.
  virtual void order_tokens(const View& from, const View& to) const = 0;
  virtual void add_rows(const AddRowsJob& job) const = 0;
  virtual void rotate_heads(const RotaryJob& job) const = 0;
  virtual void find_rotary_gradient(const RotaryGradientJob& job) const = 0;
  virtual void step_adamw(const AdamWJob& job) const = 0;
};

}  // namespace octavo
