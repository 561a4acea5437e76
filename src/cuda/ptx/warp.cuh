// Instructions that a warp or a warpgroup executes as one.
#pragma once

#include <cstdint>

#include "cuda/ptx/address.cuh"
#include "plan/layout.h"

namespace octavo::cuda {

inline constexpr unsigned kWholeWarp = 0xFFFFFFFF;

namespace ptx {

__device__ inline int lane() { return static_cast<int>(threadIdx.x % kWarpThreads); }

/// Lane 0's. The shuffles prove to the compiler that the value can live in uniform registers.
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
__device__ inline void shrink_warpgroup_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Blocks until another warpgroup has given them up.
template <int Registers>
__device__ inline void grow_warpgroup_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Four matrices of 8 rows of 16 bytes. Lane l names row l % 8 of matrix l / 8, and holds word l %
/// 4 of row l / 4 of each.
__device__ inline void store_matrices(void* row, uint4 words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
      : "memory");
}

/// The way back.
__device__ inline uint4 load_matrices(const void* row) {
  uint4 words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "r"(shared_address(row))
               : "memory");
  return words;
}

/// As `store_matrices`, but each matrix is transposed on its way.
__device__ inline void store_matrices_transposed(void* row, uint4 words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)),
               "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
               : "memory");
}

}  // namespace ptx
}  // namespace octavo::cuda
