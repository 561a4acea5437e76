// activation(gate) * up on its own, between products that aren't in FP8.
#pragma once

#include "octavo/context.h"
#include "ops/fused_casts.h"

namespace octavo {

/// All matrices of a pass have one dtype and aligned rows.
struct Gate {
  Activation activation = Activation::silu;
  MlpForm form = MlpForm::gated;
  View first;   ///< gate's output, or the joined one
  View second;  ///< up's, in the form `gated`
};

void gate_forward(const Gate& gate, const View& y, const Context& context);
/// The gradients are those of `first` and `second`. One that isn't wanted has no data.
void gate_backward(const Gate& gate, const View& gradient, const View& first_gradient,
                   const View& second_gradient, const Context& context);

}  // namespace octavo
