// The arithmetic of FBGEMM's FP8 row format.
//
// Its two formats have the bits of e4m3 and e5m2, but exponent biases of 15 and 31, so that all
// their values lie below 2, and no code for NaN or infinity. A row stores its multiplier.
#pragma once

#include <cmath>
#include <cstdint>

#include "numerics/scale_rule.h"

namespace octavo {

/// FBGEMM raises amax to its epsilon only in calls with more rows than this.
inline constexpr int kMaxRowsWithoutFloor = 20;

/// The scale rule that gives FBGEMM's bytes. FBGEMM rounds x * m to its own format, which equals x
/// * (m * code_unit) rounded to the standard one. No clamp is needed, since no finite x exceeds its
/// amax.
constexpr ScaleRule wire_rule(DType fp8, bool has_floor) {
  constexpr float kEpsilon = 1e-20F;
  const bool forward = fp8 == DType::e4m3;
  return {.largest = forward ? 0.9375F : 0.875F,
          .amax_floor = has_floor ? kEpsilon : 0.0F,
          .amax_offset = kEpsilon,
          .code_unit = forward ? 0x1p8F : 0x1p16F};
}

/// The number that a code stands for on the wire.
template <Fp8 T>
OCTAVO_HOST_DEVICE float wire_number(std::uint8_t code) {
  constexpr int kExponentBits = 7 - T::kMantissaBits;
  constexpr int kBias = 2 * T::kBias + 1;
  // Shifted into a float32's fields, the code differs from the number only by the exponent bias,
  // even if it is subnormal.
  const auto spread = static_cast<std::int32_t>(std::uint32_t{code} << 24) >> (8 - kExponentBits);
  constexpr std::uint32_t kFields = 0x80000000U | 0x7FU << (23 - T::kMantissaBits);
  return float_from_bits(static_cast<std::uint32_t>(spread) & kFields) *
         float_from_bits((254U - kBias) << 23);
}

/// Decodes by a true division, as FBGEMM. Rounding the result to 16 bits may overflow to infinity.
OCTAVO_HOST_DEVICE float wire_value(float number, float multiplier) {
  const float value = number / multiplier;
  return is_nan(value) ? canonical_nan() : value;
}

/// Computes `wire_value` in three instructions. It is exact unless the multiplier is near the ends
/// of float32's range.
class WireDivider {
 public:
  OCTAVO_HOST_DEVICE explicit WireDivider(float multiplier)
      : multiplier_(multiplier), reciprocal_(1.0F / multiplier) {}

  OCTAVO_HOST_DEVICE bool is_exact() const {
    return multiplier_ >= 0x1p-80F && multiplier_ <= 0x1p80F;
  }

  /// One correction by the exact residual gives the correctly rounded quotient. This order of signs
  /// keeps the sign of a zero.
  OCTAVO_HOST_DEVICE float operator()(float number) const {
    const float estimate = number * reciprocal_;
    return fmaf(-fmaf(estimate, multiplier_, -number), reciprocal_, estimate);
  }

 private:
  float multiplier_;
  float reciprocal_;
};

}  // namespace octavo
