// The steps of a backward pass that all layers of one input share: the sum of their dX, and X as an
// operand of their parameters' gradients.
#pragma once

#include <span>

#include "layers/backward_products.h"

namespace octavo {

/// The sum of the layers' dX, which then goes back through the norm, or to the tokens.
class InputGradient {
 public:
  InputGradient(LayerCall& pass, const BackwardInput& input);

  void add(const BackwardProducts& layer);
  void finish() const;

 private:
  LayerCall& pass_;
  const BackwardInput& input_;
  View sum_;
  Store store_ = Store::overwrite;
};

/// X as the second operand of the layers' dW. It does nothing if they have none.
class WeightGradients {
 public:
  WeightGradients(LayerCall& pass, const BackwardInput& input,
                  std::span<const BackwardLayer> layers);

  TokenFolds token_folds() const;
  void find(std::span<const BackwardProducts> layers) const;

 private:
  Operand operand() const;
  QuantizedView cast_again() const;

  LayerCall& pass_;
  const BackwardInput& input_;
  bool is_needed_;
};

/// The gradients of the adapters' first factors, from an X that is computed again.
void find_first_factor_gradients(LayerCall& pass, const BackwardInput& input,
                                 std::span<const BackwardProducts> layers);

/// The form that a dW reads of an input whose codes weren't saved. The forward pass's scales serve
/// again, unless this form has its own.
CastTarget target_for_recast(LayerCall& pass, Shape shape, const View& saved_scale);

}  // namespace octavo
