// The two ways in which a lane of the AdamW kernel reads and writes its chunks.
#pragma once

#include <cstdint>

#include "cuda/quantize/any_float.cuh"
#include "plan/adamw_job.h"

namespace octavo::cuda {

using ChunkWords = std::uint32_t[kChunkLength];

/// Packs the codes that lead the words of `round_at_random`.
template <typename T>
__device__ Chunk<T> pack_leading_bits(const ChunkWords& words) {
  Chunk<T> chunk;
#pragma unroll
  for (int word = 0; word < Chunk<T>::kWords; ++word) {
    const std::uint32_t* const from = words + word * Chunk<T>::kPerWord;
    if constexpr (Fp8<T>) {
      chunk.words[word] = ptx::prmt(ptx::prmt(from[0], from[1], 0x0073),
                                    ptx::prmt(from[2], from[3], 0x0073), 0x5410);
    } else if constexpr (Chunk<T>::kPerWord == 2) {
      chunk.words[word] = ptx::prmt(from[0], from[1], 0x7632);
    } else {
      chunk.words[word] = from[0];
    }
  }
  return chunk;
}

/// A chunk is contiguous and aligned, and all or none of it lies in the row. In both kinds of
/// access, `count` is how far the row goes on from the chunk's start, and the rest reads as zeros.
struct ChunkAccess {
  /// As many as leave a thread the registers that it needs.
  static constexpr int kBlocksPerMultiprocessor = 5;

  __device__ static std::int64_t stride(const AdamWTensor::Matrix& /*matrix*/) { return 1; }

  template <typename T>
  __device__ static Chunk<T> load(const T* from, std::int64_t /*stride*/, int count) {
    return count > 0 ? Chunk<T>::load_aligned(from) : Chunk<T>{};
  }

  template <typename T>
  __device__ static void store(const ChunkWords& words, T* to, std::int64_t /*stride*/, int count) {
    const Chunk<T> chunk = pack_leading_bits<T>(words);
    if (count > 0) chunk.store_aligned(to);
  }
};

/// Any stride, alignment and length.
struct ElementAccess {
  static constexpr int kBlocksPerMultiprocessor = 3;

  __device__ static std::int64_t stride(const AdamWTensor::Matrix& matrix) {
    return matrix.column_stride;
  }

  template <typename T>
  __device__ static Chunk<T> load(const T* from, std::int64_t stride, int count) {
    return Chunk<T>::gather(from, stride, count);
  }

  template <typename T>
  __device__ static void store(const ChunkWords& words, T* to, std::int64_t stride, int count) {
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i, to += stride) {
      if (i < count) *to = from_leading_bits<T>(words[i]);
    }
  }
};

template <typename Access, typename T>
__device__ T* address_in(const AdamWTensor::Matrix& matrix, std::uint32_t row,
                         std::int64_t column) {
  return matrix.at<T>(row, 0) + column * Access::stride(matrix);
}

/// T may be AnyFloat.
template <typename Access, typename T>
__device__ ChunkOf<T> load_from(const AdamWTensor::Matrix& matrix, std::uint32_t row,
                                std::int64_t column, int count) {
  if constexpr (kIsAnyFloat<T>) {
    return visit_float(matrix.dtype, [&]<typename Stored>(Stored) {
      const Chunk<Stored> stored = load_from<Access, Stored>(matrix, row, column, count);
      return Chunk<float>::from([&](int i) { return stored[i]; });
    });
  } else {
    return Access::load(address_in<Access, T>(matrix, row, column), Access::stride(matrix), count);
  }
}

}  // namespace octavo::cuda
