// Accumulates a thread's part of a row's PruningCounts.
#pragma once

#include "cuda/ptx/packed.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/quantize/chunk.cuh"
#include "plan/sparse_jobs.h"

namespace octavo::cuda {

class PruningCounter {
 public:
  /// Takes values that aren't yet rectified.
  template <typename T>
  __device__ void add(const Chunk<T>& chunk) {
    constexpr int kGroupWords = kSparseGroup / Chunk<T>::kPerWord;
#pragma unroll
    for (int first = 0; first < Chunk<T>::kWords; first += kGroupWords) {
      int non_zeros = kSparseGroup;
#pragma unroll
      for (int i = first; i < first + kGroupWords; ++i) {
        // Each value that is at most 0 gives a mask of -1.
        const auto zeros = static_cast<int>(ptx::Packed<T>::at_least(0, chunk.words[i]));
        non_zeros = sizeof(T) == 2 ? __dp2a_lo(zeros, 0x0101, non_zeros) : non_zeros + zeros;
      }
      non_zeros_ += non_zeros;
      dropped_ += max(non_zeros - kSparseKept, 0);
    }
  }

  /// Adds the counts to global memory. Whole warps must call this. Whole numbers add up exactly, so
  /// the atomics' order doesn't matter.
  __device__ void flush(PruningCounts counts, std::int64_t row) {
    if (counts.data == nullptr) return;
    if (blockDim.x >= kWarpThreads) {
      non_zeros_ = __reduce_add_sync(kWholeWarp, non_zeros_);
      dropped_ = __reduce_add_sync(kWholeWarp, dropped_);
      if (ptx::lane() != 0) return;
    }
    if (non_zeros_ > 0) atomicAdd(&counts.data[2 * row], static_cast<float>(non_zeros_));
    if (dropped_ > 0) atomicAdd(&counts.data[2 * row + 1], static_cast<float>(dropped_));
  }

 private:
  int non_zeros_ = 0;
  int dropped_ = 0;
};

}  // namespace octavo::cuda
