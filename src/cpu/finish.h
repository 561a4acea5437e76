#pragma once

#include "cpu/kernels/kernels.h"
#include "cpu/regions.h"
#include "plan/gemm_job.h"

namespace octavo::cpu {

/// Takes a block's sums, whose rows are `stride` apart, through the job's `finish` into its `out`.
/// The block is at most kRunLength wide.
void finish_block(const GemmJob& job, const Region& block, float* sums, int stride,
                  const Kernels& kernels);

}  // namespace octavo::cpu
