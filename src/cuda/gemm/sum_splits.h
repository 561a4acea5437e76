#pragma once

#include <cuda_runtime_api.h>

#include "plan/gemm_job.h"

namespace octavo::cuda {

/// Completes a split product: adds up its partial sums, always in the same order, and takes them
/// through its `finish` into its output.
void sum_splits(const GemmJob& job, cudaStream_t stream);

}  // namespace octavo::cuda
