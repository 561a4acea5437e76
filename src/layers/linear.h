// Y = X Wᵀ + bias and its gradients, for X [M, K], W [N, K] and the incoming gradient G [M, N].
#pragma once

#include <optional>

#include "octavo/context.h"
#include "octavo/quantized.h"
#include "octavo/view.h"
#include "plan/recipe.h"

namespace octavo {

struct LinearForward {
  View x;
  View weight;
  std::optional<View> bias;
  View y;
  // Written for the backward pass, with scales as the recipe has them. Only dW needs those of X.
  std::optional<View> x_codes;
  std::optional<View> x_scale;
  View weight_scale;
};

/// dX needs the weight again: no FP8 copy of it is kept, so none can go stale.
struct InputGradient {
  View weight;
  View weight_scale;
  View out;
};

struct WeightGradient {
  View x_codes;
  View x_scale;
  View out;
};

/// No work is spent on a gradient that is absent.
struct LinearBackward {
  View gradient;
  std::optional<InputGradient> input;
  std::optional<WeightGradient> weight;
  std::optional<View> bias;
};

void linear_forward(const LinearForward& pass, Recipe recipe, const Context& context);
void linear_backward(const LinearBackward& pass, Recipe recipe, const Context& context);

/// The rowwise backward pass's one read of G by itself, so that it can be timed.
struct GradientCast {
  View gradient;
  View weight_scale;
  View x_scale;
  QuantizedView for_input;   ///< [M, N], by row tiles
  QuantizedView for_weight;  ///< [N, M], by row tiles
};

void cast_gradient(const GradientCast& pass, const Context& context);

}  // namespace octavo
