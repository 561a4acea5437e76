#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/regions.h"
#include "plan/gemm_job.h"

namespace octavo::cpu {

/// Applies the job's epilogue fusion to a block's sums, whose rows are `stride` apart, and writes
/// its `out`. The block is at most kRunLength wide.
void apply_fusion(const GemmJob& job, const Region& block, float* sums, int stride,
                  const Kernels& kernels);

}  // namespace octavo::cpu
