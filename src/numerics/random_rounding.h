// Stochastic rounding, and the counter-based random bits that it takes.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "numerics/formats.h"

namespace octavo {

/// The larger of two numbers that aren't negative. Where one is NaN, it gives the other.
OCTAVO_HOST_DEVICE float max_number(float a, float b) {
#ifdef __CUDA_ARCH__
  return fmaxf(a, b);
#else
  return a > b || is_nan(b) ? a : b;  // unlike fmaxf, this vectorizes
#endif
}

/// A stream of random words, indexed by a tile and a column in it. The tile's number is hashed into
/// the seed of a multiplicative congruential generator, which runs along the columns. So a word
/// costs one multiplication. Only its leading bits are of use.
class RandomStream {
 public:
  RandomStream() = default;

  /// Each combination of the three gives another stream.
  constexpr RandomStream(std::uint64_t seed, std::uint64_t parameter, std::uint64_t step) {
    const std::uint64_t key = mixed(mixed(mixed(seed) + parameter) + step);
    low_key_ = static_cast<std::uint32_t>(key);
    high_key_ = static_cast<std::uint32_t>(key >> 32);
  }

  /// The word of a tile's column 0.
  constexpr std::uint32_t first_word(std::uint32_t tile) const {
    std::uint32_t word = tile * 0x9E3779B1U + low_key_;
    word = (word ^ (word >> 16)) * 0x85EBCA6BU + high_key_;
    word = (word ^ (word >> 13)) * 0xC2B2AE35U;
    return word ^ (word >> 16);
  }

  /// A word times this is the word `columns` further along its tile.
  static constexpr std::uint32_t leap(int columns) {
    std::uint32_t power = 1;
    for (std::uint32_t square = 0x915F77F5U; columns != 0; columns /= 2, square *= square) {
      if (columns % 2 != 0) power *= square;
    }
    return power;
  }

 private:
  /// One round of SplitMix64.
  static constexpr std::uint64_t mixed(std::uint64_t word) {
    word += 0x9E3779B97F4A7C15U;
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9U;
    word = (word ^ (word >> 27)) * 0x94D049BB133111EBU;
    return word ^ (word >> 31);
  }

  std::uint32_t low_key_ = 0;
  std::uint32_t high_key_ = 0;
};

/// How far the code of a T lies from the low end of a word that it leads.
template <typename T>
inline constexpr int kTrailingBits = 32 - 8 * int{sizeof(T)};

template <typename T>
OCTAVO_HOST_DEVICE T from_leading_bits(std::uint32_t word) {
  if constexpr (std::is_same_v<T, float>) {
    return float_from_bits(word);
  } else {
    return {static_cast<decltype(T::bits)>(word >> kTrailingBits<T>)};
  }
}

/// `round_at_random` to E4M3 or Float16, for a value without a sign.
template <typename T>
OCTAVO_HOST_DEVICE std::uint32_t round_magnitude_at_random(float magnitude, std::uint32_t random) {
  constexpr int kShift = kTrailingBits<T> - (23 - T::kMantissaBits);
  constexpr std::uint32_t kRebias = (127 - T::kBias) << 23;
  // This maps T's subnormals linearly onto the binade below its normals, whose exponent field
  // becomes 0. It leaves the normals alone.
  magnitude = max_number(magnitude, std::fma(magnitude, 0.5F, float_from_bits(kRebias)));
  if constexpr (std::is_same_v<T, Float16>) {
    constexpr float kOverflow = 0x1p16F;  // becomes the code of infinity
    magnitude = magnitude < kOverflow ? magnitude : kOverflow;
  }
  return (bits_of(magnitude) << kShift) + ((random >> (8 * sizeof(T))) - (kRebias << kShift));
}

/// Rounds to one of the two neighbours in T, so that the expectation is `value`. The code is in the
/// leading bits of the result, and the others are noise. For E4M3 the magnitude is at most 448.
/// float32 stays as it is, and a NaN becomes the canonical one.
template <typename T>
OCTAVO_HOST_DEVICE std::uint32_t round_at_random(float value, std::uint32_t random) {
  std::uint32_t word = bits_of(value);
  if constexpr (std::is_same_v<T, BFloat16>) {
    word += random >> 16;
  } else if constexpr (!std::is_same_v<T, float>) {
    word = (word & ~kMagnitudeMask) | round_magnitude_at_random<T>(std::fabs(value), random);
  }
  if constexpr (Fp8<T>) {
    return word;
  } else {
    return std::isnan(value) ? kMagnitudeMask : word;
  }
}

}  // namespace octavo
