#pragma once

#include <cuda_runtime_api.h>

#include "plan/gemm_job.h"

namespace octavo::cuda {

/// Finishes a split product: adds up its partial sums, always in the same order, into its output.
void sum_splits(const GemmJob& job, cudaStream_t stream);

}  // namespace octavo::cuda
