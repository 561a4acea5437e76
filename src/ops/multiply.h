// Turns a product into a job: lays out its operands, places its scales and plans its tiles.
#pragma once

#include <cstdint>

#include "ops/call.h"
#include "ops/matmul.h"

namespace octavo {

/// Codes of any layout with K along their columns, and their scales, if any.
struct Operand {
  View codes;
  ScaleMap scales = {};
  /// Only a first operand can be sparse, and only then have a bias for its rows.
  Metadata metadata = {};
  View row_bias = {};

  static Operand of(const QuantizedView& view) { return {view.data, ScaleMap::of(view)}; }
};

/// `to` is row-major.
void copy_codes(Call& call, const View& from, const View& to);

/// Tensor cores take FP8 with K contiguous only, and TMA takes aligned rows only.
View laid_out_for_gemm(Call& call, const View& codes);

/// The same for the transpose of a matrix whose rows are grouped, which is padded on the way.
View transposed_and_padded(Call& call, const View& codes, const Groups& groups);

enum class Store : std::uint8_t { overwrite, add };

/// Without groups, a product is dense.
struct GroupedAxis {
  Ragged ragged = Ragged::none;
  Groups groups;
};

/// out = a bᵀ + bias. Only the sizes that the kernels can address are checked here.
void multiply(Call& call, const Operand& a, const Operand& b, const View& out,
              const MatmulOptions& options = {}, Store store = Store::overwrite,
              const GroupedAxis& axis = {}, const Fusions& fusions = {});

}  // namespace octavo
