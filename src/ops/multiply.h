// Turns a product into a job: lays out its operands, places its scales and plans its tiles.
#pragma once

#include <cstdint>

#include "ops/call.h"
#include "ops/matmul.h"

namespace octavo {

/// Codes of any layout with K along their columns, and their scales, if any. Or else values from
/// `in_half_precision`.
struct Operand {
  View codes;
  ScaleMap scales = {};
  /// Only a first operand can be sparse, and only then have a bias for its rows.
  Metadata metadata = {};
  View row_bias = {};

  static Operand of(const QuantizedView& view) { return {view.data, ScaleMap::of(view)}; }
};

/// Copies codes of any strides into a row-major `to`.
void copy_codes(Call& call, const View& from, const View& to);

/// Returns `codes`, or a copy if the GEMM can't read them: tensor cores need K contiguous, and TMA
/// needs aligned rows.
View laid_out_for_gemm(Call& call, const View& codes);

/// Copies the transpose of a matrix with grouped rows into the GEMM's layout, and pads the groups.
View transposed_and_padded(Call& call, const View& codes, const Groups& groups);

enum class Store : std::uint8_t { overwrite, add };

/// Which axis is grouped, and how. The default is a dense GEMM.
struct GroupedAxis {
  Ragged ragged = Ragged::none;
  Groups groups;
};

/// out = a bᵀ + bias. Only the sizes that the kernels can address are checked here.
void multiply(Call& call, const Operand& a, const Operand& b, const View& out,
              const MatmulOptions& options = {}, Store store = Store::overwrite,
              const GroupedAxis& axis = {}, const Fusions& fusions = {});

}  // namespace octavo
