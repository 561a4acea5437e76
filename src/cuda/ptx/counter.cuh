// A counter in global memory by which blocks of one kernel tell each other that work is done.
#pragma once

#include <cstdint>

namespace octavo::cuda::ptx {

/// Whoever sees the new count also sees what this thread, and those it has met, did before.
__device__ inline void count_up(std::uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline void wait_for_count(const std::uint32_t* counter, std::uint32_t wanted) {
  std::uint32_t count = 0;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  } while (count < wanted);
}

}  // namespace octavo::cuda::ptx
