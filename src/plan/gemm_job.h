// One scaled product, as a back end receives it.
#pragma once

#include <cstdint>

#include "octavo/view.h"
#include "plan/finish.h"
#include "plan/groups.h"
#include "plan/scale_map.h"
#include "plan/sparse_matrix.h"

namespace octavo {

inline constexpr int kGemmTileRows = 128;
/// Partial sums move to float32 after this much of K, which is also the length of a scale tile.
inline constexpr int kGemmStepLength = kTileLength;

constexpr int step_length(bool is_sparse) {
  return is_sparse ? kSparseStepLength : kGemmStepLength;
}

/// The narrowest tile. With operands swapped, it holds all the tokens of a decoding step.
inline constexpr int kFewColumns = 64;

/// Whether that tile holds all the tokens of such an output, whichever way round it lies.
constexpr bool has_few_tokens(Shape out) {
  return out.rows <= kFewColumns || out.columns <= kFewColumns;
}

/// Keeps the rows of a split product's partial sums aligned.
inline constexpr int kPartialSumColumns = 4;

enum class Accumulation : std::uint8_t {
  fast,      ///< the tensor cores keep the whole sum
  promoted,  ///< each step's sum is added to a float32 total
  scaled,    ///< the same, times the step's scales
};

/// Which axis of a product the groups cut.
enum class Ragged : std::uint8_t {
  none,
  /// a and out are one matrix each, and a group's rows meet its own batch of b and of the bias.
  /// Whatever a and its scales hold, the result for the rest is zero.
  rows,
  padded_rows,  ///< the same, but a and its scales are padded
  /// a and b are one matrix each, and padded along K. A group's sum is its own batch of out. There
  /// are no scales but those of steps, and no bias.
  k,
};

constexpr bool has_ragged_rows(Ragged ragged) {
  return ragged == Ragged::rows || ragged == Ragged::padded_rows;
}

/// Promotion takes a second set of sums. The widest tile has registers for only half of that.
constexpr int pieces_of_tile(int tile_columns) { return tile_columns == 256 ? 2 : 1; }

/// How the GPU divides a product.
struct GemmPlan {
  int tile_columns = 0;  ///< 64, 128, 192 or 256
  int cluster_size = 1;  ///< 1, or 2 blocks that lie one above the other and share b
  int band_tiles = 1;    ///< tiles are visited in bands of this width, to stay in L2
  int clusters = 0;      ///< in the grid
  int splits = 1;        ///< parts of K, none empty, that are summed apart; 1 for a stack
};

/// out = (sum over steps of (a_step_scale * b_step_scale) * (a bᵀ)) * (row_scale * column_scale)
///       + bias, and then `finish`
///
/// `out` is not empty, though K may be 0. Any of the four scale maps may be empty.
struct GemmJob {
  View a;                 ///< [batches, M, K], with aligned rows
  View b;                 ///< [batches or 1, N, K], with aligned rows
  View out;               ///< [batches, M, N], row-major or column-major, of any alignment
  View bias;              ///< [b's batches or 1, 1, N]; absent if its data is null
  ScaleMap a_step_scale;  ///< over a
  ScaleMap b_step_scale;  ///< over b; the same for all of a 128 x 128 block
  ScaleMap row_scale;     ///< over a; constant along K
  ScaleMap column_scale;  ///< over b; constant along K
  Accumulation accumulation = Accumulation::promoted;  ///< `scaled` if there is a step scale
  /// The result is rounded to `out`'s dtype, and then added to what `out` holds.
  bool adds_to_out = false;
  GemmPlan plan;
  /// For a split K: contiguous float32 of [splits, M, N rounded up to kPartialSumColumns].
  View partial_sums;
  /// A zeroed word from which clusters draw their tiles. Null if each cluster has just one.
  std::uint32_t* tile_counter = nullptr;
  /// With groups there is always a counter, and K isn't split. Ragged rows take no cluster, and
  /// their `out` is row-major.
  Ragged ragged = Ragged::none;
  Groups groups;
  /// If set, `a` is the kept codes of a sparse matrix, in e4m3. It has no step scales and no
  /// groups.
  Metadata metadata;
  View row_bias;  ///< [1, 1, M], in place of `bias`; only with metadata or the narrowest tile
  /// Only for a dense product without groups that isn't `fast`, and overwrites a row-major `out`.
  Finish finish = {};

  constexpr std::int64_t depth() const { return b.shape.columns; }
  constexpr bool is_sparse() const { return static_cast<bool>(metadata); }
};

}  // namespace octavo
