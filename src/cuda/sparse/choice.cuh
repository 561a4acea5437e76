// The 2:4 choice on packed words, so that groups of 16-bit values are ranked two at a time.
#pragma once

#include "cuda/ptx/packed.cuh"
#include "numerics/sparsity.h"

namespace octavo::cuda {

/// Word i holds position i of one group, or of two groups of 16-bit values.
template <typename T>
struct Places {
  using Math = ptx::Packed<T>;

  std::uint32_t words[kSparseGroup];

  /// Ranks as `sparse_key` does, provided there is no minus infinity. `key_bits` keeps or clears
  /// the signs.
  __device__ SparseChoice choose(std::uint32_t key_bits) const {
    std::uint32_t keys[kSparseGroup];
#pragma unroll
    for (int i = 0; i < kSparseGroup; ++i)
      keys[i] = Math::smaller(words[i] & key_bits, Math::infinities());
    return SparseChoice::of([&](int i, int j) { return Math::at_least(keys[i], keys[j]); });
  }

  __device__ std::uint32_t first(SparseChoice choice) const {
    return choice.first(words[0], words[1], words[2]);
  }
  __device__ std::uint32_t second(SparseChoice choice) const {
    return choice.second(words[1], words[2], words[3]);
  }
};

/// The two kept positions that a group's nibble of metadata names.
struct KeptPlaces {
  std::uint32_t first;
  std::uint32_t second;

  __device__ static KeptPlaces of(std::uint32_t nibbles, int group) {
    return {nibbles >> (4 * group) & 3, nibbles >> (4 * group + 2) & 3};
  }
};

}  // namespace octavo::cuda
