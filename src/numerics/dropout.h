// Dropout whose mask is a function of a seed and an element's place, and so is never stored.
#pragma once

#include <algorithm>
#include <cstdint>

namespace octavo {

/// The mask of one row. A hash serves two neighbouring columns, with 16 bits for each.
class DropoutRow {
 public:
  constexpr DropoutRow(std::uint32_t seed, std::uint32_t threshold, std::uint32_t row)
      : key_(hashed(hashed(seed) + row * kGoldenRatio)), threshold_(threshold) {}

  /// `column` is even, and `which` is 0 for it and 1 for the next. The two share their hash.
  constexpr bool keeps(std::uint32_t column, int which) const {
    const std::uint32_t word = hashed(key_ + column * kGoldenRatio);
    return (which == 0 ? word & 0xFFFF : word >> 16) >= threshold_;
  }

 private:
  static constexpr std::uint32_t kGoldenRatio = 0x9E3779B1;

  /// The finalizer of MurmurHash3.
  static constexpr std::uint32_t hashed(std::uint32_t word) {
    word = (word ^ (word >> 16)) * 0x85EBCA6BU;
    word = (word ^ (word >> 13)) * 0xC2B2AE35U;
    return word ^ (word >> 16);
  }

  std::uint32_t key_;
  std::uint32_t threshold_;
};

/// It only zeroes. The caller multiplies `gain` into something small.
struct Dropout {
  static constexpr std::uint32_t kLevels = 1 << 16;

  const std::uint32_t* seed = nullptr;  ///< on the device; null for no dropout
  std::uint32_t threshold = 0;          ///< the probability, in `kLevels`

  /// For a probability from 0 to below 1.
  static constexpr Dropout of(double probability, const std::uint32_t* seed) {
    const auto halves = static_cast<std::uint32_t>(probability * 2 * kLevels);
    return {seed, std::min((halves + 1) / 2, kLevels - 1)};
  }

  constexpr explicit operator bool() const { return seed != nullptr; }
  constexpr float gain() const { return float{kLevels} / static_cast<float>(kLevels - threshold); }
  constexpr DropoutRow row(std::int64_t index) const {
    return {*seed, threshold, static_cast<std::uint32_t>(index)};
  }
};

}  // namespace octavo
