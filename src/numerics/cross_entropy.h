// Cross-entropy of one token's logits, and its gradient.
#pragma once

#include <cmath>
#include <cstdint>

#include "numerics/activation.h"

namespace octavo {

/// What the softmax reads of a product's result x: cap * tanh(scale * x / cap), or scale * x.
struct LogitTransform {
  float scale = 1;
  float cap = 0;  ///< 0 for none

  template <bool Caps>
  OCTAVO_HOST_DEVICE Activated apply(float x) const {
    if constexpr (Caps) {
      const float squashed = tanhf(x * (scale / cap));
      return {cap * squashed, scale * (1.0F - squashed * squashed)};
    } else {
      return {scale * x, scale};
    }
  }

  /// Calls `visitor.template operator()<Caps>()`.
  template <typename Visitor>
  constexpr void visit(const Visitor& visitor) const {
    if (cap != 0) return visitor.template operator()<true>();
    return visitor.template operator()<false>();
  }
};

/// The distribution that a token should have: most of it on the target, and the rest on all alike.
struct Smoothing {
  float on_target = 1;
  float on_each = 0;

  static constexpr Smoothing of(double label_smoothing, std::int64_t vocabulary) {
    return {static_cast<float>(1 - label_smoothing),
            static_cast<float>(label_smoothing / static_cast<double>(vocabulary))};
  }
};

/// All that a logit's gradient needs to know of the token's other logits.
///
/// The largest logit stays apart from the logarithm, or a large one would round that away.
struct alignas(16) TokenSoftmax {
  static constexpr int kIgnored = -1;

  // No default values, since shared memory takes none.
  float largest;
  float log_sum;  ///< of exp(logit - largest)
  float weight;   ///< the gradient of the token's loss
  int target;

  static constexpr TokenSoftmax ignored() { return {0, 0, 0, kIgnored}; }
  constexpr bool is_ignored() const { return target == kIgnored; }

  /// `mean_logit` is read only with smoothing, so that a masked logit otherwise does no harm.
  OCTAVO_HOST_DEVICE float loss(float target_logit, float mean_logit, Smoothing smoothing) const {
    const float of_target = log_sum - (target_logit - largest);
    if (smoothing.on_each == 0) return of_target;
    const float of_all = log_sum - (mean_logit - largest);
    return smoothing.on_target * of_target + (1.0F - smoothing.on_target) * of_all;
  }

  /// The gradient of the product's result, for a token that isn't ignored.
  OCTAVO_HOST_DEVICE float gradient(Activated logit, bool is_target, Smoothing smoothing) const {
    const float probability = exponential(logit.value - largest - log_sum);
    const float wanted = smoothing.on_each + (is_target ? smoothing.on_target : 0.0F);
    return (probability - wanted) * (weight * logit.slope);
  }
};

}  // namespace octavo
