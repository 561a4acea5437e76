#pragma once

#include <cuda_runtime_api.h>

#include "plan/gemm_job.h"

namespace octavo::cuda {

/// Completes a split-K GEMM: adds up its partial sums in a fixed order, applies its fusion and
/// writes its output.
void reduce_split_k(const GemmJob& job, cudaStream_t stream);

}  // namespace octavo::cuda
