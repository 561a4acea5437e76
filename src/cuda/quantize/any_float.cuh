// Chunks of a matrix whose dtype is known only at run time. A branch at each access keeps a kernel
// from needing an instance for every combination of its tensors' dtypes.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/quantize/chunk.cuh"

namespace octavo::cuda {

/// In place of an element type: whichever float the view says. Its chunks are held in float32.
struct AnyFloat {};

template <typename T>
inline constexpr bool kIsAnyFloat = std::is_same_v<T, AnyFloat>;

template <typename T>
using ChunkOf = Chunk<std::conditional_t<kIsAnyFloat<T>, float, T>>;

/// Loads an aligned chunk, or gives zeros unless it `exists`.
template <typename T>
__device__ ChunkOf<T> load_chunk_at(const View& matrix, std::int64_t row, std::int64_t column,
                                    bool exists) {
  if constexpr (kIsAnyFloat<T>) {
    return visit_float(matrix.dtype, [&]<typename Stored>(Stored) {
      const Chunk<Stored> stored = load_chunk_at<Stored>(matrix, row, column, exists);
      return Chunk<float>::from([&](int i) { return stored[i]; });
    });
  } else {
    return exists ? Chunk<T>::load_aligned(matrix.at<T>(0, row, 0) + column) : Chunk<T>{};
  }
}

}  // namespace octavo::cuda
