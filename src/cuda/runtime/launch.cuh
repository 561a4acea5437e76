// Every kernel is a dependent launch: it may start while the one before it is still draining.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstdint>
#include <limits>

#include "cuda/runtime/driver.h"
#include "octavo/error.h"

namespace octavo::cuda {

/// Each thread calls this before it touches global memory, or waits for one that has. For the same
/// reason no kernel marks its inputs `__restrict__` or reads them with `__ldg`: such loads may be
/// moved above the wait.
__device__ inline void wait_for_earlier_kernels() {
  cudaGridDependencySynchronize();
  cudaTriggerProgrammaticLaunchCompletion();
}

struct Grid {
  std::int64_t blocks = 1;
  dim3 threads;
  int shared_bytes = 0;
  int cluster_size = 1;
};

template <typename... Parameters>
void launch(void (*kernel)(Parameters...), const Grid& grid, cudaStream_t stream,
            const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw ValueError("octavo: a stack of 2^31 or more small matrices is too long; split it");
  }
  if (grid.shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               grid.shared_bytes),
          "reserving shared memory");
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(grid.blocks)),
                                  .blockDim = grid.threads,
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = grid.cluster_size > 1 ? 2U : 1U};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace octavo::cuda
