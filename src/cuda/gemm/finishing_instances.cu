// The table of the GEMM's instances for a job with a `finish`.
#include "cuda/gemm/instance.cuh"

namespace octavo::cuda {

Instance finishing_instance_for(const GemmJob& job) {
  using enum gemm::Variant;
  return job.plan.tile_columns == 256 ? dense_instance_for<256, finishing>(job)
                                      : dense_instance_for<128, finishing>(job);
}

}  // namespace octavo::cuda
