// How a group's amax becomes its scale, and how a code and a scale become a value again.
#pragma once

#include <limits>

#include "numerics/formats.h"

namespace octavo {

/// A multiplier turns real values into codes; a scale turns codes into real values.
struct Scaling {
  float multiplier;
  float scale;
};

struct ScaleRule {
  float largest = 0;  ///< of the FP8 format
  float amax_floor = 0;
  float amax_limit = std::numeric_limits<float>::infinity();
  bool power_of_two = false;
  float amax_offset = 0;
  /// If not 0, the multiplier itself is stored as the scale, and codes are this much larger.
  float code_unit = 0;

  /// The rule of `quantize`. Its floor gives a group of zeros a tiny scale.
  static constexpr ScaleRule standard(DType fp8) { return {largest_of(fp8), 1e-12F}; }

  /// A gradient times a scale can be 1e-19 in healthy training, so this floor is only as high as
  /// keeps the multiplier finite and the scale normal.
  static constexpr ScaleRule for_gradients(DType fp8) {
    return {largest_of(fp8), largest_of(fp8) * 0x1p-126F};
  }

  constexpr ScaleRule in_powers_of_two() const {
    ScaleRule rule = *this;
    rule.power_of_two = true;
    return rule;
  }

  /// A NaN multiplier makes every code of the group NaN.
  OCTAVO_HOST_DEVICE Scaling operator()(float amax) const {
    if (!is_finite(amax)) return {canonical_nan(), canonical_nan()};
    const float capped = amax < amax_limit ? amax : amax_limit;
    float multiplier = largest / (amax_offset + (capped > amax_floor ? capped : amax_floor));
    if (power_of_two) multiplier = float_from_bits(bits_of(multiplier) & kInfinityBits);
    if (code_unit != 0) return {multiplier * code_unit, multiplier};
    return {multiplier, 1.0F / multiplier};
  }

 private:
  static constexpr float largest_of(DType fp8) {
    return fp8 == DType::e4m3 ? kLargest<E4M3> : kLargest<E5M2>;
  }
};

/// With a given scale no amax notices an infinity, and the conversion would saturate it.
OCTAVO_HOST_DEVICE float infinity_to_nan(float value) { return value * 0.0F + value; }

/// The real value of a decoded code, ready to be rounded to `Out` without overflow.
template <typename Out>
OCTAVO_HOST_DEVICE float real_value(float code, float scale) {
  constexpr float kLimit = kLargest<Out>;
  const float value = code * scale;
  if (is_nan(value)) return canonical_nan();
  if (!is_finite(code) || !is_finite(scale)) return value;
  if (value > kLimit) return kLimit;
  return value < -kLimit ? -kLimit : value;
}

}  // namespace octavo
