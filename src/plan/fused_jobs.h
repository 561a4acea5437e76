// Casts that compute their input in registers, so that it is never stored in 16 or 32 bits.
//
// A job's matrices aren't empty. They and its `values` share one shape and one dtype, have aligned
// rows, and are a multiple of kChunkLength wide. A few fields say that they take any float dtype.
// Arithmetic is in float32, and a computed value is rounded once to the matrices' dtype before it
// is cast, as if it had been stored.
#pragma once

#include <cstdint>

#include "numerics/activation.h"
#include "plan/routing_jobs.h"
#include "plan/sparse_jobs.h"

namespace octavo {

/// The widest norm: one block holds a row, or its part of the weight's gradient, in registers.
inline constexpr std::int64_t kMaxNormColumns = 16384;
/// The widest gated product: one cluster holds a row of the gate and of the up projection.
inline constexpr std::int64_t kMaxGatedColumns = 131072;

/// RMSNorm or LayerNorm: (x - mean) * inverse_rms * (weight_offset + weight) + bias, where
/// inverse_rms = 1 / sqrt(mean((x - mean)²) + epsilon). What has no data counts as zero.
struct RowNorm {
  View x;
  View weight;  ///< one aligned row, of any float dtype
  float weight_offset = 0;
  float epsilon = 0;
  /// One for each row, contiguous. A forward job writes it, and a backward job reads it.
  float* inverse_rms = nullptr;
  float* mean = nullptr;  ///< as `inverse_rms`
  View bias = {};         ///< as `weight`

  /// Whether it is an RMSNorm with a weight of x's dtype and no bias, as most models' are. The GPU
  /// has leaner kernels for that.
  constexpr bool is_basic() const {
    return weight.data != nullptr && weight.dtype == x.dtype && bias.data == nullptr &&
           mean == nullptr;
  }

  constexpr bool shares_dtype(const View& other) const {
    return other.data == nullptr || other.dtype == x.dtype;
  }
};

/// (activation(gate) * up) * weight. Without `up`, it is a plain MLP's activation(gate), which
/// takes no weights.
struct GatedProduct {
  View gate;
  View up;  ///< absent if it has no columns
  Activation activation = Activation::silu;
  const float* row_weights = nullptr;  ///< 1 if absent
  /// Optional: counts of the rectified gate, made by the row job under `relu2` without `up`.
  PruningCounts counts = {};

  constexpr bool has_up() const { return up.shape.columns > 0; }
};

/// Each token's row of x, once for each of its choices. A job's plan is for the rows of x.
struct GatheredRows {
  View x;
  Routing routing;

  constexpr Shape shape() const { return {1, x.shape.rows * routing.per_token, x.shape.columns}; }
};

/// Computes the rows of a RowNorm, a GatedProduct or GatheredRows, and casts them, stores them, or
/// both.
template <typename Source>
struct FusedRowJob {
  Source source;
  CastForm form;  ///< local, by row, in e4m3, with aligned rows and no fold; optional
  View values;    ///< absent if its data is null
  RowCastPlan plan;
  CounterReset reset;

  constexpr bool casts() const { return form.codes.data != nullptr; }
};

/// Stores out = residual + multiplier * norm(x), rounded once. Without a residual, it stores
/// norm(x).
struct NormJob {
  RowNorm norm;
  View residual;  ///< of any float dtype; absent if its data is null
  float multiplier = 1;
  View out;  ///< of any float dtype
  RowCastPlan plan;
};

/// Casts a norm's output again, tile by tile. It reads the statistics that the forward job wrote,
/// and so computes that job's values, bit for bit.
struct NormRecastJob {
  RowNorm norm;
  CastForm form;  ///< in e4m3, with no fold; local by block, or else by row or by tensor
};

/// The outputs for one of the matrices that a GatedGradientJob computes. Each is optional.
struct TileOutputs {
  /// As a TileCastJob's, but in e4m3, and with scales that are given or local to a tile.
  CastForms forms;
  float* tile_column_sums = nullptr;  ///< as a TileCastJob's
  View values;                        ///< absent if its data is null

  constexpr bool is_cast() const { return !forms.empty() || tile_column_sums != nullptr; }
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
  /// As in a TileCastJob. The source has row weights if and only if this is set, and no output then
  /// has `values`.
  Groups groups = {};
  /// With groups, optionally receives each tile's partial sum of the row weights' gradients: a
  /// row's sum of gradient * (activation(gate) * up). Contiguous [tiles across, rows], with a row
  /// at index `choice_of_row[row]`. Nothing is written for rows in no group.
  float* row_weight_shares = nullptr;
  const int* choice_of_row = nullptr;
};

/// The backward pass of residual + multiplier * norm(x). Each output is absent if its data is null.
struct NormGradientJob {
  RowNorm norm;
  View gradient;  ///< of any float dtype
  View x_gradient;
  /// Partial sums of the weight's gradient: contiguous float32 of [1, shares, columns]. Row s sums
  /// the input's rows s, s + shares and so on.
  View weight_shares;
  std::int64_t shares = 0;  ///< from 1 to the number of rows
  RowCastPlan plan;
  View bias_shares = {};  ///< as `weight_shares`; only if the norm has a bias
  /// What reaches x around the norm, and is added to its gradient. Optional, of any float dtype.
  View skip_gradient = {};
  float multiplier = 1;

  constexpr bool is_basic() const {
    return norm.is_basic() && norm.shares_dtype(gradient) && norm.shares_dtype(skip_gradient);
  }
};

}  // namespace octavo
