// Casts whose input is computed on the way, so that it never lies in memory in 16 or 32 bits.
//
// A job's matrices aren't empty. They and its `values` share one shape and one dtype, have aligned
// rows, and are a multiple of kChunkLength wide. Arithmetic is in float32, and a computed value is
// rounded once to that dtype before it is cast, as if it had been stored.
#pragma once

#include <array>
#include <cstdint>

#include "numerics/activation.h"
#include "plan/sparse_jobs.h"

namespace octavo {

/// A block holds such a row, or its share of the weight's gradient, in registers.
inline constexpr std::int64_t kMostNormColumns = 16384;
/// A cluster holds such a row of the gate and of the up projection.
inline constexpr std::int64_t kMostGatedColumns = 131072;

/// x * inverse_rms * (weight_offset + weight), with inverse_rms = 1 / sqrt(mean(x²) + epsilon).
struct RmsNorm {
  View x;
  View weight;  ///< one aligned row, of the same dtype
  float weight_offset = 0;
  float epsilon = 0;
  /// One for each row, contiguous. The forward job writes it, and the backward job reads it.
  float* inverse_rms = nullptr;
};

/// (activation(gate) * up) * weight. An activation that isn't gated reads no `up`, which counts as
/// 1 and has no gradient, and takes no weights.
struct GatedProduct {
  View gate;
  View up;
  Activation activation = Activation::silu;
  const float* row_weights = nullptr;  ///< 1 if absent
  PruningCounts counts = {};  ///< optional: of the rectified gate, by the row job under `relu2`
};

/// Row r is row `source_rows[r]` of x.
struct GatheredRows {
  View x;
  const int* source_rows = nullptr;
  std::int64_t count = 0;
};

/// Computes the rows of one of the three above, and casts or stores them.
template <typename Source>
struct FusedRowJob {
  Source source;
  CastForm form;  ///< local, by row, in e4m3, with aligned rows and no fold
  View values;    ///< if its data is set, it is written in place of the form
  RowCastPlan plan;
  CounterReset reset;
};

/// What becomes of one of the matrices that a GatedGradientJob computes. Any of it may be absent.
struct TileOutputs {
  /// As a TileCastJob's, but in e4m3, and with scales that are given or local to a tile.
  std::array<CastForm, 2> forms;
  int form_count = 0;
  float* tile_column_sums = nullptr;  ///< as a TileCastJob's
  View values;                        ///< absent if its data is null
};

/// Reads each tile of gate, up and the product's gradient once, for all that the backward products
/// of a gated MLP need. The product itself is computed again, because it wasn't saved.
struct GatedGradientJob {
  GatedProduct source;
  View gradient;
  TileOutputs gate_gradient;  ///< (gradient * weight) * up * slope(gate)
  TileOutputs up_gradient;    ///< (gradient * weight) * activation(gate)
  TileOutputs product;
  CounterReset reset;
  /// As a TileCastJob's. The source has row weights if and only if this is set, and no output then
  /// has `values`.
  Groups groups = {};
  /// With groups, may receive each tile's share in the row weights' gradients, which is a row's sum
  /// of gradient * (activation(gate) * up). Contiguous [tiles across, rows], where a row takes the
  /// place `choice_of_row[row]`. Nothing is written for the rest.
  float* row_weight_shares = nullptr;
  const int* choice_of_row = nullptr;
};

/// The backward pass of an RmsNorm. Either output is absent if its data is null.
struct NormGradientJob {
  RmsNorm norm;
  View gradient;
  View x_gradient;
  /// Contiguous float32 of [1, shares, columns], whose rows add up to the weight's gradient. Row s
  /// takes the input's rows s, s + shares and so on.
  View weight_shares;
  std::int64_t shares = 0;  ///< from 1 to the number of rows
  RowCastPlan plan;
};

}  // namespace octavo
