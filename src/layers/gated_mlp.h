// down(activation(gate(X)) * up(X)). The product in the middle is never saved: the backward pass
// computes it again from the outputs of gate and up.
#pragma once

#include <optional>

#include "layers/projections.h"
#include "plan/fused_jobs.h"

namespace octavo {

struct GatedMlpForward {
  ForwardInput input;
  /// Their outputs have one dtype and aligned rows, and are as wide as a GatedProduct may be.
  ForwardLayer gate;
  ForwardLayer up;
  ForwardLayer down;
  Activation activation = Activation::silu;
  /// Written for down's dW, unless that takes a form of its own, as under `blockwise`.
  std::optional<View> product_scale;
};

struct GatedMlpBackward {
  BackwardInput input;
  BackwardLayer gate;
  BackwardLayer up;
  BackwardLayer down;
  View gradient;
  GatedProduct product;  ///< not read if only down's bias needs a gradient
  View product_scale;    ///< read only for down's dW
};

void gated_mlp_forward(const GatedMlpForward& pass, Recipe recipe, const Context& context);
void gated_mlp_backward(const GatedMlpBackward& pass, Recipe recipe, const Context& context);

}  // namespace octavo
