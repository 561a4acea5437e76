// What sets one recipe apart from another.
#pragma once

#include "numerics/scale_rule.h"
#include "octavo/quantized.h"
#include "plan/recipe.h"

namespace octavo {

struct RecipeCasts {
  Granularity operands;  ///< of X and W, which are e4m3
  bool power_of_two;
  DType gradient_dtype;
  /// Of G as the first operand of a backward product, with the summed axis along its rows.
  Granularity gradient;
  /// In the backward products the rows of X and W lie along the summed axis, so row scales can't
  /// be applied to the result. They are multiplied into G before it is cast.
  bool folds_scales;

  static constexpr RecipeCasts of(Recipe recipe) {
    if (recipe == Recipe::rowwise) {
      return {Granularity::row, true, DType::e4m3, Granularity::row_tile, true};
    }
    return {Granularity::tensor, false, DType::e5m2, Granularity::tensor, false};
  }

  constexpr ScaleRule operand_rule() const {
    ScaleRule rule = ScaleRule::standard(DType::e4m3);
    rule.power_of_two = power_of_two;
    return rule;
  }
};

}  // namespace octavo
