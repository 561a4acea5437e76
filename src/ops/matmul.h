// The epilogue fusions that the graph rewriter uses, beyond the public `matmul`.
#pragma once

#include <optional>

#include "numerics/activation.h"
#include "octavo/matmul.h"
#include "plan/epilogue_fusion.h"

namespace octavo {

/// The result becomes activation((a b + bias) * multiplier + residual), before any out_scale.
struct Fusions {
  std::optional<View> residual = {};  ///< of the output's shape, with aligned rows
  std::optional<Activation> activation = {};
  std::optional<View> amax = {};  ///< one float32, which gets the result's largest magnitude
  /// Whether infinities saturate in an FP8 result. Otherwise they get a NaN code.
  bool saturates_infinities = false;
  float multiplier = 1;       ///< only with a residual
  LowRankTerm low_rank = {};  ///< added to a b
};

void matmul(const QuantizedView& a, const QuantizedView& b, const View& out,
            const MatmulOptions& options, const Fusions& fusions, const Context& context);

/// Copies codes of any strides into a row-major `to`, so that several products can share the copy.
void copy_codes(const View& from, const View& to, const Context& context);

}  // namespace octavo
