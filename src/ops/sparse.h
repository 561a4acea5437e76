// 2:4 sparse FP8: making it, expanding it and multiplying with it. The layout is internal, and not
// meant for files.
#pragma once

#include <cstdint>
#include <span>

#include "numerics/sparsity.h"
#include "octavo/matmul.h"

namespace octavo {

/// A stack of [rows, columns], in memory that the caller owns. See plan/sparse_matrix.h.
struct SparseView {
  View data;  ///< e4m3 of SparseMatrix::kept_shape, with aligned rows
  /// Exactly Metadata::bytes, aligned to 16.
  std::span<std::uint8_t> metadata;
  View scale;  ///< one for each row
  std::int64_t columns = 0;
};

struct SparsifyOptions {
  SparseActivation activation = SparseActivation::identity;
  Keep keep = Keep::magnitude;
  bool scale_is_given = false;  ///< read `out.scale` instead of writing it
};

/// `x` may have any strides.
void sparsify(const View& x, const SparseView& out, const SparsifyOptions& options,
              const Context& context);

void dequantize(const SparseView& x, const View& out, const Context& context);

/// As the dense `matmul`.
void matmul(const SparseView& a, const QuantizedView& b, const View& out,
            const MatmulOptions& options, const Context& context);

/// out = a weightᵀ + bias, for a weight of [N, K]. `a` is scaled by tensor, row or block, and is
/// one matrix if the weight is, or else has as many.
void matmul_transposed(const QuantizedView& a, const SparseView& weight, const View& out,
                       const MatmulOptions& options, const Context& context);

}  // namespace octavo
