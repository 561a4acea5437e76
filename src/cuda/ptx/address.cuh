// Addresses in shared memory, a block's own and its peers'.
#pragma once

#include <cstdint>

namespace octavo::cuda::ptx {

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The same place in the shared memory of block `rank` of the cluster.
__device__ inline std::uint32_t peer_address(const void* pointer, std::uint32_t rank) {
  std::uint32_t address = 0;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(pointer)), "r"(rank));
  return address;
}

}  // namespace octavo::cuda::ptx
