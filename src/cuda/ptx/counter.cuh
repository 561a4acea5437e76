// A counter in global memory by which blocks of one kernel tell each other that work is done.
#pragma once

#include <cstdint>

namespace octavo::cuda::ptx {

/// Adds 1 with release semantics: whoever acquires the new count also sees the earlier writes of
/// this thread, and of those it has synchronized with.
__device__ inline void red_release_add(std::uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ inline std::uint32_t ld_acquire(const std::uint32_t* counter) {
  std::uint32_t count = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

}  // namespace octavo::cuda::ptx
