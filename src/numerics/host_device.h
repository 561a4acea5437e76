// Macros and float bit helpers for code that compiles for both the host and the device.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define OCTAVO_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define OCTAVO_HOST_DEVICE inline
#endif

namespace octavo {

OCTAVO_HOST_DEVICE std::uint32_t bits_of(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  return std::bit_cast<std::uint32_t>(value);
#endif
}

OCTAVO_HOST_DEVICE float float_from_bits(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  return std::bit_cast<float>(bits);
#endif
}

inline constexpr std::uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr std::uint32_t kInfinityBits = 0x7F800000;

/// The bits of |value|. As integers they sort like the magnitudes, with NaN above infinity.
OCTAVO_HOST_DEVICE std::uint32_t magnitude_bits(float value) {
  return bits_of(value) & kMagnitudeMask;
}

OCTAVO_HOST_DEVICE bool is_finite(float value) { return magnitude_bits(value) < kInfinityBits; }
OCTAVO_HOST_DEVICE bool is_nan(float value) { return magnitude_bits(value) > kInfinityBits; }

/// The NaN that GPU arithmetic yields. The CPU writes the same one.
OCTAVO_HOST_DEVICE float canonical_nan() { return float_from_bits(kMagnitudeMask); }

}  // namespace octavo
