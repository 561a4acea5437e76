// AdamW's arithmetic for one element.
//
// The CPU and the GPU give the same bits. So the compiler gets no product that it could fuse with a
// sum, and roots and reciprocals are iterations of fma: the GPU's own approximations can't be
// repeated on a CPU, and its exact ones branch.
#pragma once

#include <cmath>
#include <cstdint>

#include "numerics/random_rounding.h"
#include "numerics/scale_rule.h"

namespace octavo {

/// A product that nvcc may not fuse into a sum that follows.
OCTAVO_HOST_DEVICE float unfused_product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

/// Within 6e-7 of the root of a normal number, with a mean error near zero, which matters because a
/// root feeds the next step's. Zero, infinity and NaN give themselves.
OCTAVO_HOST_DEVICE float portable_sqrt(float x) {
  // Halving the exponent gives 1/√x times 0.87 to 0.92. Two Newton steps follow, whose constants
  // absorb that factor and centre the error.
  const float guess = float_from_bits(0x5F200000U - (bits_of(x) >> 1));
  const float rough = x * guess;
  const float correction = std::fma(-rough, guess, 2.38924503F);
  const float root = rough * correction;
  return unfused_product(root, std::fma(root * (guess * correction), -0.174421204F, 1.05592832F));
}

/// Within an ulp, for x from 2^-126 to 2^125.
OCTAVO_HOST_DEVICE float portable_reciprocal(float x) {
  // Negating the exponent is right to 5%. A step of third order follows, then one of Newton's.
  const float guess = float_from_bits(0x7EF31000U - bits_of(x));
  const float error = std::fma(-x, guess, 1.0F);
  const float close = std::fma(guess, std::fma(error, error, error), guess);
  return std::fma(close, std::fma(-x, close, 1.0F), close);
}

/// The sum of (1 - rate)^k for k below `terms`, which is at least 1. Built by doubling, it has none
/// of the cancellation in 1 - beta^terms.
OCTAVO_HOST_DEVICE float geometric_sum(float rate, std::int64_t terms) {
  const auto joined = [rate](float a, float b) { return std::fma(-rate * a, b, a + b); };
  float sum = 0;
  for (float run = 1; terms > 0; terms /= 2, run = joined(run, run)) {
    if (terms % 2 != 0) sum = sum == 0 ? run : joined(sum, run);
  }
  return sum;
}

struct AdamWSettings {
  float learning_rate = 0;
  float first_rate = 1;   ///< 1 - beta1, which float32 holds more exactly than beta1
  float second_rate = 1;  ///< 1 - beta2
  float epsilon = 0;
  float weight_decay = 0;
  std::uint64_t seed = 0;
};

/// An element's first moment, and the root of its second. Also the scales of a tile of those.
struct Moments {
  float first = 0;
  float root = 0;
};

/// All that the elements of one parameter share in one step.
struct AdamWCoefficients {
  AdamWCoefficients() = default;

  /// `step` counts from 1. Gradients are `gradient_scale` times their true size.
  OCTAVO_HOST_DEVICE AdamWCoefficients(const AdamWSettings& settings, std::uint32_t parameter,
                                       std::int64_t step, float gradient_scale)
      : first_decay(1 - settings.first_rate),
        first_gain(settings.first_rate / gradient_scale),
        second_decay(1 - settings.second_rate),
        root_decay(std::sqrt(second_decay)),
        root_gain(std::sqrt(settings.second_rate) / gradient_scale),
        weight_factor(std::fma(-settings.learning_rate, settings.weight_decay, 1.0F)),
        random(settings.seed, parameter, step),
        is_skipped(false) {
    const float first_correction = settings.first_rate * geometric_sum(settings.first_rate, step);
    const float root_correction =
        std::sqrt(settings.second_rate * geometric_sum(settings.second_rate, step));
    step_size = settings.learning_rate * root_correction / first_correction;
    epsilon = max_number(settings.epsilon * root_correction, kMinScale);
    // By Cauchy-Schwarz, first² <= second · (1 - beta1)² / (1 - beta2) · Σ (beta1² / beta2)^k.
    const float ratio = first_decay == 0 ? 0 : first_decay * first_decay / second_decay;
    const float sum = geometric_sum(1 - ratio, step);
    min_root = is_finite(sum) ? std::sqrt(settings.second_rate / sum) / settings.first_rate : 0;
  }

  /// The moments after a gradient, from the codes and scales of those before it.
  OCTAVO_HOST_DEVICE Moments advance(Moments codes, Moments scales, float gradient) const {
    const float root = codes.root * (scales.root * root_decay);
    return {add_to_first(codes.first, scales.first * first_decay, gradient),
            portable_sqrt(add_to_second(root * root, gradient))};
  }

  OCTAVO_HOST_DEVICE float add_to_first(float first, float decay, float gradient) const {
    return std::fma(first, decay, gradient * first_gain);
  }

  OCTAVO_HOST_DEVICE float add_to_second(float decayed_second, float gradient) const {
    const float scaled = gradient * root_gain;
    return std::fma(scaled, scaled, decayed_second);
  }

  /// Raises a root that rounding has left smaller than exact Adam's could be.
  OCTAVO_HOST_DEVICE Moments bounded(Moments moments) const {
    return {moments.first, max_number(moments.root, std::fabs(moments.first) * min_root)};
  }

  /// The new weight, which is NaN unless the moments are finite.
  OCTAVO_HOST_DEVICE float updated(float weight, Moments moments) const {
    const float ratio =
        moments.first * portable_reciprocal(infinity_to_nan(moments.root + epsilon));
    return std::fma(ratio, -step_size, weight * weight_factor);
  }

  float first_decay = 0;
  float first_gain = 0;
  float second_decay = 0;
  float root_decay = 0;
  float root_gain = 0;
  float weight_factor = 1;
  /// The bias corrections are folded into this and `epsilon`.
  float step_size = 0;
  float epsilon = 0;
  float min_root = 0;  ///< for each unit of the first moment
  RandomStream random;
  bool is_skipped = true;
};

/// Moments that aren't finite start again from zero, so that their tile's scales stay finite.
OCTAVO_HOST_DEVICE Moments finite_or_zero(Moments moments) {
  const std::uint32_t first = magnitude_bits(moments.first);
  const std::uint32_t root = magnitude_bits(moments.root);
  const std::uint32_t kept = (first > root ? first : root) < kInfinityBits ? ~0U : 0U;
  return {float_from_bits(bits_of(moments.first) & kept),
          float_from_bits(bits_of(moments.root) & kept)};
}

/// The scale follows the amax exactly, so a tile that decays as a whole keeps its codes, and gains
/// no noise. The margin keeps rounding errors from carrying a code past the largest.
OCTAVO_HOST_DEVICE Scaling moment_scaling(float amax) {
  constexpr float kScaleOfOne = (1 + 0x1p-21F) / kLargest<E4M3>;
  const float scale = max_number(amax * kScaleOfOne, kMinScale);
  return {portable_reciprocal(scale), scale};
}

}  // namespace octavo
