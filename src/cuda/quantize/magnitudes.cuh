// Largest magnitudes, found two at a time where they have 16 bits. NaN counts as the largest.
#pragma once

#include <cstdint>

#include "cuda/quantize/chunk.cuh"

namespace octavo::cuda {

/// The larger magnitude in each of eight places, with any sign.
template <typename T>
__device__ Chunk<T> larger_magnitudes(Chunk<T> a, const Chunk<T>& b) {
#pragma unroll
  for (int i = 0; i < Chunk<T>::kWords; ++i)
    a.words[i] = ptx::max_magnitudes<T>(a.words[i], b.words[i]);
  return a;
}

/// The largest magnitude so far in each of a chunk's eight places.
template <typename T>
class Magnitudes {
 public:
  Magnitudes() = default;
  __device__ explicit Magnitudes(const Chunk<T>& chunk) : largest_(chunk) {}

  __device__ void raise(const Chunk<T>& chunk) { largest_ = larger_magnitudes(largest_, chunk); }

  __device__ float operator[](int place) const { return fabsf(largest_[place]); }

  /// The largest of all eight, as the bits of a float32.
  __device__ std::uint32_t largest_bits() const {
    Chunk<T> all = largest_;
#pragma unroll
    for (int i = 1; i < Chunk<T>::kWords; ++i)
      all.words[0] = ptx::max_magnitudes<T>(all.words[0], all.words[i]);
    return max(magnitude_bits(all[0]), magnitude_bits(all[Chunk<T>::kPerWord - 1]));
  }

 private:
  Chunk<T> largest_;
};

/// Raises an amax that very many threads share. Reading it first lets most skip the atomic.
__device__ inline void atomic_max(float* amax, std::uint32_t bits) {
  auto* const word = reinterpret_cast<std::uint32_t*>(amax);
  if (bits > __ldcg(word)) atomicMax(word, bits);
}

}  // namespace octavo::cuda
