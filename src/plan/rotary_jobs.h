// The norms of q and k and their rotary embedding, in one pass over both tensors.
//
// Every view is of floats, with any strides; those that are written are row-major. Arithmetic is in
// float32, and a result is rounded once.
#pragma once

#include <array>
#include <cstdint>

#include "plan/heads_view.h"
#include "plan/rotary_plan.h"

namespace octavo {

/// n * (weight_offset + weight) + bias, where n is x over its root mean square, after centering.
struct HeadNorm {
  /// Each is [1, heads, features], with a row stride of 0 if all heads share it, and is absent if
  /// its data is null. With no weight, the offset doesn't count.
  View weight;
  View bias;
  float epsilon = 0;
  float weight_offset = 0;
  bool is_centered = false;  ///< LayerNorm
};

/// [batches, tokens, entries], of one dtype. Not read if the layout rotates nothing.
struct RotaryTables {
  View cos;
  View sin;
};

/// y = rotate(norm(x)).
struct RotaryJob {
  struct Tensor {
    HeadsView x;
    HeadsView y;
    bool has_norm = false;
    HeadNorm norm;
  };

  std::array<Tensor, kRotaryTensors> tensors;
  RotaryTables tables;
  bool is_transposed = false;  ///< the backward pass of tensors that have no norm
  RotaryPlan plan;
};

/// The backward pass of tensors that have a norm. It finds their statistics again from x.
struct RotaryGradientJob {
  /// Each output is absent if its data is null.
  struct Tensor {
    HeadsView x;
    HeadNorm norm;
    HeadsView gradient;
    HeadsView x_gradient;
    /// Partial sums in contiguous float32: [blocks, 1, features] if all heads share the parameter,
    /// and else [runs, heads, features].
    View weight_shares;
    View bias_shares;
  };

  std::array<Tensor, kRotaryTensors> tensors;
  RotaryTables tables;
  RotaryPlan plan;
};

/// How the GPU reads and writes a job's views, from the fastest way to the most general.
enum class RotaryAccess : std::uint8_t {
  bfloat16_chunks,  ///< every piece is one aligned chunk, and every view is in bfloat16
  chunks,           ///< the same in any mixture of dtypes
  elements,         ///< any sizes and strides
};

RotaryAccess access_of(const RotaryJob& job);
RotaryAccess access_of(const RotaryGradientJob& job);

}  // namespace octavo
