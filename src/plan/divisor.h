#pragma once

#include <bit>
#include <cstdint>

namespace octavo {

/// Divides by a multiplication and a shift. The GPU has no integer division, and emulates it in
/// over 20 instructions.
class Divisor {
 public:
  Divisor() = default;

  /// `value` is from 1 to 2^31.
  constexpr explicit Divisor(std::uint32_t value)
      : value_(value),
        shift_(31 + std::bit_width(value - 1)),
        multiplier_(
            static_cast<std::uint32_t>(((std::uint64_t{1} << shift_) + value - 1) / value)) {}

  constexpr std::uint32_t value() const { return value_; }

  /// Exact for numbers below 2^31.
  constexpr std::uint32_t quotient(std::uint32_t number) const {
    return static_cast<std::uint32_t>(std::uint64_t{number} * multiplier_ >> shift_);
  }

  constexpr std::uint32_t remainder(std::uint32_t number) const {
    return number - quotient(number) * value_;
  }

 private:
  std::uint32_t value_ = 1;
  std::uint32_t shift_ = 31;
  std::uint32_t multiplier_ = 1U << 31;
};

}  // namespace octavo
