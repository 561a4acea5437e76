// Random ways of writing FP8 codes times their scales.
#pragma once

#include "graph/random/draws.h"

namespace octavo::graph {

/// For each axis, how many neighbours share a scale. 0 stands for all of them.
using Runs = std::vector<int>;

struct Operand {
  Value value = 0;
  DType format = DType::e4m3;
  Runs runs;
  /// False if something was done to it that the rewriter need not see through.
  bool is_plain = true;
};

/// From new inputs, with views before and after dequantizing.
Operand draw_operand(Draws& draws, const Lengths& shape, DType format, const Runs& runs);

/// Scales, clamps and casts, now and then in a way that just misses the kernel's.
Value draw_codes_of(Draws& draws, Value real, DType format, Value scale);

/// Casts and scales. `scale` broadcasts.
Value draw_real_values_of(Draws& draws, Value codes, Value scale);

/// A new one that broadcasts to `shape`. Only runs of 1 get entries of their own.
Value draw_scale(Draws& draws, const Lengths& shape, const Runs& runs);

}  // namespace octavo::graph
