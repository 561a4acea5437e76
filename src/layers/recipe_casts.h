// What sets one recipe apart from another.
#pragma once

#include <limits>

#include "numerics/scale_rule.h"
#include "octavo/quantized.h"
#include "plan/recipe.h"

namespace octavo {

/// In FP8, X and W are always e4m3.
struct RecipeCasts {
  Granularity input;   ///< of X in the forward product
  Granularity weight;  ///< of W in both passes, and of X as it is saved for dW
  bool power_of_two;
  DType gradient_dtype;
  /// Of G as the first operand of a backward product, with the summed axis along its rows.
  Granularity gradient;
  /// If not, the forward pass casts X only to save it, and the backward pass finds the scales of W
  /// and of an MLP's product. So a pass without gradients casts nothing.
  bool is_fp8_forward = true;
  float amax_limit = std::numeric_limits<float>::infinity();

  static constexpr RecipeCasts of(Recipe recipe) {
    using enum Granularity;
    if (recipe == Recipe::rowwise) return {row, row, true, DType::e4m3, row_tile};
    if (recipe == Recipe::backward) return {row, row, true, DType::e4m3, row_tile, false};
    if (recipe == Recipe::blockwise) return {row_tile, block, false, DType::e4m3, row_tile};
    return {tensor, tensor, false, DType::e5m2, tensor};
  }

  /// In the backward products the rows of X and W lie along the summed axis, so row scales can't
  /// be applied to the result. They are multiplied into G before it is cast.
  constexpr bool folds_scales() const { return weight == Granularity::row; }

  /// Otherwise dW takes a second form of X.
  constexpr bool saves_forward_input() const { return input == weight; }

  constexpr ScaleRule operand_rule() const {
    ScaleRule rule = ScaleRule::for_layers(DType::e4m3);
    rule.amax_limit = amax_limit;
    return power_of_two ? rule.in_powers_of_two() : rule;
  }
};

}  // namespace octavo
