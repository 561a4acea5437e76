// Magnitudes compare as integers, two at a time where they have 16 bits. NaN is then the largest.
#pragma once

#include <cstdint>

#include "cuda/quantize/chunk.cuh"

namespace octavo::cuda {

/// The largest magnitude so far in each of a chunk's eight places.
template <typename T>
class Magnitudes {
 public:
  Magnitudes() = default;
  __device__ explicit Magnitudes(const Chunk<T>& chunk) { raise(chunk); }

  __device__ void raise(const Chunk<T>& chunk) {
#pragma unroll
    for (int i = 0; i < Chunk<T>::kWords; ++i) {
      largest_.words[i] = larger(largest_.words[i], chunk.words[i] & kMask);
    }
  }

  __device__ float operator[](int place) const { return largest_[place]; }

  /// Of all eight, as the bits of a float32.
  __device__ std::uint32_t largest_bits() const {
    std::uint32_t word = 0;
#pragma unroll
    for (const std::uint32_t own : largest_.words) word = larger(word, own);
    if constexpr (kPairs) {
      return magnitude_bits(
          to_float(T{static_cast<std::uint16_t>(max(word >> 16, word & 0xFFFF))}));
    } else {
      return word;
    }
  }

 private:
  static constexpr bool kPairs = sizeof(T) == 2;
  static constexpr std::uint32_t kMask = kPairs ? 0x7FFF7FFF : kMagnitudeMask;

  __device__ static std::uint32_t larger(std::uint32_t a, std::uint32_t b) {
    return kPairs ? __vmaxu2(a, b) : max(a, b);
  }

  Chunk<T> largest_;
};

/// For an amax that very many threads raise. Most see that they needn't queue for the atomic.
__device__ inline void raise_shared_amax(float* amax, std::uint32_t bits) {
  auto* const word = reinterpret_cast<std::uint32_t*>(amax);
  if (bits > __ldcg(word)) atomicMax(word, bits);
}

}  // namespace octavo::cuda
