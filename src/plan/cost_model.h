// Predicts from shapes alone whether FP8 pays, so that every rank and every device agrees.
#pragma once

#include <cstdint>

#include "plan/recipe.h"

namespace octavo {

struct LinearShape {
  std::int64_t tokens = 0;
  std::int64_t in_features = 0;
  std::int64_t out_features = 0;
};

/// How many times faster than in bf16 a layer's forward and backward passes run, in eager mode.
double predict_linear_speedup(LinearShape shape, Recipe recipe);

}  // namespace octavo
