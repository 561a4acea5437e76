// One compiled kernel of the skeleton.
#pragma once

#include "cuda/gemm/kernel.cuh"

namespace octavo::cuda {

struct Instance {
  void (*kernel)(gemm::Parameters);
  int shared_bytes;
};

template <typename Config>
constexpr Instance instance_of() {
  return {gemm::kernel<Config>, sizeof(gemm::SharedMemory<Config>)};
}

/// These are compiled apart, so that both tables build at once.
Instance sparse_instance_for(const GemmJob& job);

}  // namespace octavo::cuda
