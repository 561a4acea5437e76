// Each of these enqueues one kernel, or a few. plan/backend.h says what they do.
#pragma once

#include <cuda_runtime_api.h>

#include "plan/backend.h"
#include "plan/fused_jobs.h"

namespace octavo::cuda {

void fill(const View& out, float value, cudaStream_t stream);
void find_amax(const AmaxJob& job, cudaStream_t stream);
void cast_rows(const RowCastJob& job, cudaStream_t stream);
void cast_tiles(const TileCastJob& job, cudaStream_t stream);
void cast_strips(const StripCastJob& job, cudaStream_t stream);
void cast_normalized(const FusedRowJob<RowNorm>& job, cudaStream_t stream);
void cast_gated(const FusedRowJob<GatedProduct>& job, cudaStream_t stream);
void cast_gathered(const FusedRowJob<GatheredRows>& job, cudaStream_t stream);
void cast_gated_gradient(const GatedGradientJob& job, cudaStream_t stream);
void normalize(const NormJob& job, cudaStream_t stream);
void recast_normalized(const NormRecastJob& job, cudaStream_t stream);
void find_norm_gradient(const NormGradientJob& job, cudaStream_t stream);
void sum_rows(const View& x, const View& out, const Groups& groups, cudaStream_t stream);
void copy_codes(const View& from, const View& to, const Groups& groups, cudaStream_t stream);
void scan_buckets(const BucketScanJob& job, cudaStream_t stream);
void dequantize(const DequantizeJob& job, cudaStream_t stream);
void convert(std::span<const ConvertJob> jobs, cudaStream_t stream);
void multiply_thin(std::span<const ThinProduct> products, cudaStream_t stream);
void multiply(const GemmJob& job, cudaStream_t stream);
void find_token_losses(const TokenLossJob& job, cudaStream_t stream);
void cast_logit_gradient(const LogitGradientJob& job, cudaStream_t stream);
void sum_losses(const LossSumJob& job, cudaStream_t stream);
void find_outliers(const FindOutliersJob& job, cudaStream_t stream);
void add_outliers(const AddOutliersJob& given, int processors, cudaStream_t stream);
void lay_out_groups(const GroupJob& job, cudaStream_t stream);
void route(const RoutingJob& job, cudaStream_t stream);
void sum_by_token(const TokenSumJob& job, cudaStream_t stream);
void sparsify(const SparsifyJob& job, cudaStream_t stream);
void cast_sparse_gradient(const SparseGradientJob& job, cudaStream_t stream);
void expand(const ExpandJob& job, cudaStream_t stream);
void measure_features(const FeatureJob& job, cudaStream_t stream);
void pick_densest(const DensestJob& job, cudaStream_t stream);
void prune_tokens(const TokenPruneJob& job, cudaStream_t stream);
void add_rows(const AddRowsJob& job, cudaStream_t stream);
void order_tokens(const View& from, const View& to, cudaStream_t stream);
void rotate_heads(const RotaryJob& job, cudaStream_t stream);
void find_rotary_gradient(const RotaryGradientJob& job, cudaStream_t stream);
void step_adamw(const AdamWJob& job, cudaStream_t stream);

}  // namespace octavo::cuda
