// The norms of q and k with their rotary embedding, forward and backward.
#pragma once

#include <optional>
#include <span>

#include "octavo/context.h"
#include "plan/rotary_jobs.h"

namespace octavo {

/// What q and k have in common.
struct RotaryOptions {
  std::optional<RotaryTables> tables;  ///< each has the tensors' batches, or one for all
  bool pairs = false;
  bool half_tables = false;
  /// Whether a norm spans all heads of a token. Its parameters then have a value for each feature
  /// of each head; those of other norms may instead be one row for all heads.
  bool over_all_heads = false;
};

struct RotaryForward {
  HeadsView x;
  std::optional<HeadNorm> norm;
  HeadsView y;
};

struct RotaryBackward {
  HeadsView x;  ///< read only under a norm
  std::optional<HeadNorm> norm;
  HeadsView gradient;
  std::optional<HeadsView> x_gradient;
  std::optional<View> weight_gradient;  ///< contiguous, as is the bias's
  std::optional<View> bias_gradient;
};

/// Takes one or two tensors, and no workspace.
void rotary_forward(std::span<const RotaryForward> tensors, const RotaryOptions& options,
                    const Context& context);
void rotary_backward(std::span<const RotaryBackward> tensors, const RotaryOptions& options,
                     const Context& context);

}  // namespace octavo
