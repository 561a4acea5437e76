// RMSNorm and LayerNorm: what a fused block may begin with, and the passes of a norm on its own.
#pragma once

#include <optional>

#include "octavo/context.h"
#include "ops/fused_casts.h"

namespace octavo {

/// See RowNorm. The input, the weight and the bias have aligned rows, and any float dtypes.
struct Norm {
  std::optional<View> weight;  ///< 1 if absent, whatever the offset
  std::optional<View> bias;
  float epsilon = 0;
  float weight_offset = 0;
  bool is_centered = false;  ///< LayerNorm
  /// Contiguous float32, which the forward pass writes: a row of M inverse RMS values, then for
  /// LayerNorm a row of M means.
  View statistics;

  static constexpr int statistics_per_row(bool is_centered) { return is_centered ? 2 : 1; }
};

/// Turns a block's result y into x + multiplier * y, rounded once. x has aligned rows.
struct Residual {
  View x;
  float multiplier = 1;
};

void norm_forward(const View& x, const Norm& norm, const std::optional<Residual>& residual,
                  const View& y, const Context& context);
void norm_backward(const View& x, const Norm& norm, const IncomingGradients& incoming,
                   const NormGradients& gradients, const Context& context);

/// `norm_backward` as a step of a block's pass.
void differentiate_norm(Call& call, const View& x, const Norm& norm,
                        const IncomingGradients& incoming, const NormGradients& gradients);

}  // namespace octavo
