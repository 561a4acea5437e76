// Both backward products have one form. With the saved operand S (W or X) and its scales s:
//
//   dX = cast(G  · sᵀ) Wq        summed over N
//   dW = cast(Gᵀ · sᵀ) Xq        summed over M
//
// One read of G makes both first operands and the bias gradient. A recipe that folds no scales
// leaves s with S.
#pragma once

#include <optional>

#include "layers/layer_call.h"
#include "layers/projections.h"
#include "ops/cast.h"
#include "ops/multiply.h"

namespace octavo {

/// What is folded into Gᵀ for each dW of one saved input: its scales, capped at the outliers.
struct TokenFolds {
  View folds;
  Outliers outliers;

  /// Runs a job if the recipe folds scales.
  static TokenFolds of(LayerCall& pass, const View& saved_scale);

  /// Multiplies a form of Gᵀ that has these folds with X, and adds the outliers' shares.
  void find_weight_gradient(LayerCall& pass, const QuantizedView& form, const Operand& x,
                            const View& out, Store store) const;
};

/// G or Gᵀ as a first operand, with the scales of the saved operand's rows folded in.
CastTarget folded_into(const QuantizedView& out, const View& saved_scale, const RecipeCasts& casts,
                       float gain = 1);

/// One layer's steps, in this order. The forms of G outlive each other, so the caller takes each in
/// the scope that suits it. A step for an absent gradient does nothing.
class BackwardProducts {
 public:
  /// Takes the form for dW. G has a row for each of the pass's, and this many columns.
  BackwardProducts(LayerCall& pass, const BackwardLayer& layer, std::int64_t features,
                   const TokenFolds& tokens);

  void take_form_for_input();
  /// What to make of G.
  CastRequest request() const;
  /// Its steps for G come before `find_input_gradient`.
  const AdapterProducts& adapter() const { return adapter_; }
  void find_input_gradient(const View& out, Store store) const;
  /// `x` comes from `second_operand`.
  void find_weight_gradient(const Operand& x) const;

 private:
  QuantizedView weight_in_fp8() const;

  LayerCall& pass_;
  const BackwardLayer& layer_;
  std::int64_t features_;
  TokenFolds tokens_;
  AdapterProducts adapter_;
  View weight_scale_;  ///< in the recipe's granularity, once there is a form for dX
  std::optional<QuantizedView> weight_;  ///< if it came in FP8, or had to be cast for its scales
  std::optional<QuantizedView> for_input_;
  std::optional<QuantizedView> for_weight_;
};

/// Room for a saved operand that is cast anew, as a backward product reads it.
QuantizedView take_transposed(LayerCall& pass, Shape shape);

/// Casts an operand whose scales weren't saved into such room.
QuantizedView cast_transposed(LayerCall& pass, const View& operand);

/// Moves the codes if a product can't read them as they lie, so that several products needn't.
Operand second_operand(LayerCall& pass, const QuantizedView& saved);

}  // namespace octavo
