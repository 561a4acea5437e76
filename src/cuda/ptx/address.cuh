// Instructions on addresses.
#pragma once

#include <cstdint>

namespace octavo::cuda::ptx {

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The address that corresponds to `pointer` in the shared memory of block `rank` of the cluster.
__device__ inline std::uint32_t peer_address(const void* pointer, std::uint32_t rank) {
  std::uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

/// Keeps a pointer to global memory in registers, or the compiler recomputes it at each use.
template <typename T>
__device__ inline void materialize_global(T*& pointer) {
  asm("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
}

__device__ inline void prefetch_to_l2(const void* line) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
}

}  // namespace octavo::cuda::ptx
