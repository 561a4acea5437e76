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

inline constexpr float kMinScale = std::numeric_limits<float>::min();

struct ScaleRule {
  float largest = 0;  ///< of the FP8 format
  float amax_floor = 0;
  float amax_limit = std::numeric_limits<float>::infinity();
  bool power_of_two = false;
  float amax_offset = 0;
  /// For the codec. If not 0, the multiplier itself is stored in place of the scale, and codes are
  /// this many times larger.
  float code_unit = 0;
  /// The amax that an all-zero group is treated as having.
  float amax_of_zeros = 0;
  /// The codes stand for the input times this. Only the scale changes, so that costs no pass.
  float gain = 1;

  /// The rule of the layers. Its amax floor is the lowest that keeps the multiplier finite and the
  /// scale normal. Zeros get the smallest scale of all, so that it dominates no tile when it is
  /// folded into a gradient.
  static constexpr ScaleRule for_layers(DType fp8) {
    return {largest_of(fp8), largest_of(fp8) * kMinScale};
  }

  /// The rule of `quantize`, whose scales other programs read. Zeros get torchao's scale.
  static constexpr ScaleRule standard(DType fp8) {
    ScaleRule rule = for_layers(fp8);
    rule.amax_of_zeros = 1e-12F;
    return rule;
  }

  constexpr ScaleRule in_powers_of_two() const {
    ScaleRule rule = *this;
    rule.power_of_two = true;
    return rule;
  }

  /// The multiplier and the scale for an amax. A non-finite amax gives a NaN multiplier, which
  /// makes every code of the group NaN.
  OCTAVO_HOST_DEVICE Scaling operator()(float amax) const {
    if (!is_finite(amax)) return {canonical_nan(), canonical_nan()};
    if (amax == 0) amax = amax_of_zeros;
    const float capped = amax < amax_limit ? amax : amax_limit;
    float multiplier = largest / (amax_offset + (capped > amax_floor ? capped : amax_floor));
    if (power_of_two) multiplier = float_from_bits(bits_of(multiplier) & kInfinityBits);
    if (code_unit != 0) return {multiplier * code_unit, multiplier};
    return {multiplier, 1.0F / multiplier * gain};
  }

 private:
  static constexpr float largest_of(DType fp8) {
    return fp8 == DType::e4m3 ? kLargest<E4M3> : kLargest<E5M2>;
  }
};

/// For casts with a given scale, where no amax would notice an infinity and the FP8 conversion
/// would saturate it.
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
