// The CPU's way to do each job of plan/backend.h. No result depends on the machine.
#pragma once

#include "cpu/kernels/kernels.h"
#include "plan/backend.h"

namespace octavo::cpu {

struct Machine {
  const Kernels& kernels;
  int threads;
};

void find_amax(const AmaxJob& job, const Machine& machine);
void cast_rows(const RowCastJob& job, const Machine& machine);
void cast_tiles(const TileCastJob& job, const Machine& machine);
void cast_normalized(const FusedRowJob<RmsNorm>& job, const Machine& machine);
void cast_gated(const FusedRowJob<GatedProduct>& job, const Machine& machine);
void cast_gathered(const FusedRowJob<GatheredRows>& job, const Machine& machine);
void cast_gated_gradient(const GatedGradientJob& job, const Machine& machine);
void find_norm_gradient(const NormGradientJob& job, const Machine& machine);
void sum_rows(const View& x, const View& out, const Groups& groups, const Machine& machine);
void copy_codes(const View& from, const View& to, const Groups& groups, const Machine& machine);
void scan_buckets(const BucketScanJob& job);
void dequantize(const DequantizeJob& job, const Machine& machine);
void multiply(const GemmJob& job, const Machine& machine);
void lay_out_groups(const GroupJob& job);
void route(const RoutingJob& job, const Machine& machine);
void sum_by_token(const TokenSumJob& job, const Machine& machine);

}  // namespace octavo::cpu
