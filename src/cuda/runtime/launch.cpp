#include "cuda/runtime/launch.h"

#include <array>
#include <limits>
#include <unordered_map>

#include "cuda/runtime/driver.h"
#include "octavo/error.h"

namespace octavo::cuda {
namespace {

/// Finding a kernel in a context and reserving its shared memory take as long as launching it, so
/// each thread does them once. A context's id is never used again, even after a reset.
CUfunction loaded_function(const void* kernel, int shared_bytes) {
  struct Loaded {
    unsigned long long context = 0;  // NOLINT(google-runtime-int): the driver's type
    CUfunction function = nullptr;
  };
  thread_local std::unordered_map<const void*, Loaded> known;

  Loaded current;
  check(driver().get_context_id(nullptr, &current.context), "reading the current context");
  Loaded& loaded = known[kernel];
  if (loaded.function != nullptr && loaded.context == current.context) return loaded.function;
  if (shared_bytes > 0) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
          "reserving shared memory");
  }
  check(cudaGetFuncBySymbol(&current.function, kernel), "loading a kernel");
  loaded = current;
  return loaded.function;
}

}  // namespace

void launch_kernel(const void* kernel, const Grid& grid, cudaStream_t stream, void** arguments) {
  if (grid.blocks > std::numeric_limits<int>::max()) {
    throw ValueError("octavo: a stack of 2^31 or more small matrices is too long; split it");
  }
  std::array<CUlaunchAttribute, 2> attributes{};
  attributes[0].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  attributes[0].value.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  attributes[1].value.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(grid.blocks),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = grid.threads.x,
                              .blockDimY = grid.threads.y,
                              .blockDimZ = grid.threads.z,
                              .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                              .hStream = stream,
                              .attrs = attributes.data(),
                              .numAttrs = grid.cluster_size > 1 ? 2U : 1U};
  check(driver().launch(&config, loaded_function(kernel, grid.shared_bytes), arguments, nullptr),
        "launching a kernel");
}

}  // namespace octavo::cuda
