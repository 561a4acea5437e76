// The scaled FP8 matrix product.
#pragma once

#include <optional>

#include "octavo/context.h"
#include "octavo/quantized.h"

namespace octavo {

struct MatmulOptions {
  /// One row of N values, in any of the output's three dtypes, added in float32.
  std::optional<View> bias;
  /// Accumulate all of K in the tensor cores, which keep only about 14 bits.
  bool fast_accumulation = false;
  /// The result's scale: one float32 value. Set it if and only if the output is FP8.
  std::optional<View> out_scale = {};
};

/// out[M, N] = a[M, K] b[K, N] + bias for each matrix of a stack. `b` may be a single matrix.
///
/// `a` is scaled by tensor, row, row tile or block, and `b` by tensor, column or block. `out` is
/// row-major. An operand is read in place if K is its contiguous axis and its other strides and its
/// address are multiples of 16 bytes; otherwise it is first copied into the workspace. A small
/// output with a long K keeps partial sums there too.
void matmul(const QuantizedView& a, const QuantizedView& b, const View& out,
            const MatmulOptions& options, const Context& context);

}  // namespace octavo
