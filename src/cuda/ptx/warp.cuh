// Instructions that a warp or a warpgroup executes as one.
#pragma once

#include <cstdint>

#include "cuda/ptx/address.cuh"
#include "plan/layout.h"

namespace octavo::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

namespace ptx {

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }

/// Broadcasts lane 0's value. The shuffles show the compiler that it can live in uniform registers.
template <typename Words>
__device__ inline Words uniform(Words value) {
  constexpr int kWordBytes = 4;
  int words[sizeof(Words) / kWordBytes];
  memcpy(words, &value, sizeof(value));
#pragma unroll
  for (int& word : words) word = __shfl_sync(kWholeWarp, word, 0);
  memcpy(&value, words, sizeof(value));
  return value;
}

/// True in one lane, and always the same one.
__device__ inline bool elect_one() {
  std::uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

template <int Registers>
__device__ inline void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Raises the warpgroup's register count. Blocks until another warpgroup has given up enough.
template <int Registers>
__device__ inline void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Stores four 8×8 matrices of 16-bit values from registers into shared memory. Lane l gives the
/// address of row l % 8 of matrix l / 8, and holds word l % 4 of row l / 4 of each.
__device__ inline void stmatrix(void* row, uint4 words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

/// Loads four 8×8 matrices from shared memory into registers, in the layout of `stmatrix`.
__device__ inline uint4 ldmatrix(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

/// As `stmatrix`, but transposes each matrix.
__device__ inline void stmatrix_trans(void* row, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

}  // namespace ptx
}  // namespace octavo::cuda
