// A counter in global memory by which blocks of one kernel tell each other that work is done.
#pragma once

#include <cstdint>

namespace octavo::cuda::ptx {

/// Whoever sees the new count also sees what this thread, and those it has met, did before.
__device__ inline void count_up(std::uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline std::uint32_t read_count(const std::uint32_t* counter) {
  std::uint32_t count = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

}  // namespace octavo::cuda::ptx
