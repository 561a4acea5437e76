// One GEMM, of scaled FP8 codes or of 16-bit values, as a back end receives it.
#pragma once

#include <cstdint>

#include "octavo/view.h"
#include "plan/epilogue_fusion.h"
#include "plan/groups.h"
#include "plan/scale_map.h"
#include "plan/sparse_matrix.h"

namespace octavo {

inline constexpr int kGemmTileRows = 128;
/// The bytes of a row in one step along K. In FP8 a scale tile is as long, and each step's sums are
/// promoted.
inline constexpr int kGemmStepLength = kTileLength;

constexpr int step_length(bool is_sparse) {
  return is_sparse ? kSparseStepLength : kGemmStepLength;
}

/// The narrowest tile. With operands swapped, it holds all the tokens of a decoding step.
inline constexpr int kFewColumns = 64;

/// Whether either axis of the output fits in the narrowest tile.
constexpr bool has_few_tokens(Shape out) {
  return out.rows <= kFewColumns || out.columns <= kFewColumns;
}

/// Split-K partial sums are padded to a multiple of this many columns, to keep their rows aligned.
inline constexpr int kPartialSumColumns = 4;

enum class Accumulation : std::uint8_t {
  fast,      ///< the tensor cores keep the whole sum
  promoted,  ///< each step's sum is added to a float32 total
  scaled,    ///< as `promoted`, but each sum is first multiplied by the step's scales
};

/// Which axis of a grouped GEMM is divided into groups.
enum class Ragged : std::uint8_t {
  none,
  /// a and out are one matrix each, and a group's rows use its own batch of b and of the bias. Rows
  /// in no group come out as zero, whatever a and its scales hold.
  rows,
  padded_rows,  ///< as `rows`, but a and its scales are padded
  /// a and b are one matrix each, and padded along K. Each group's sum goes to its own batch of
  /// out. Only step scales are allowed, and no bias.
  k,
};

constexpr bool has_ragged_rows(Ragged ragged) {
  return ragged == Ragged::rows || ragged == Ragged::padded_rows;
}

/// How many column pieces a tile is computed in. Promotion needs a second set of accumulators, and
/// the widest tile has registers for only half of one.
constexpr int pieces_of_tile(int tile_columns) { return tile_columns == 256 ? 2 : 1; }

/// How the GPU divides a product.
struct GemmPlan {
  int tile_columns = 0;  ///< 64, 128, 192 or 256
  int cluster_size = 1;  ///< 1, or 2 blocks with vertically adjacent tiles, which share b
  int band_tiles = 1;    ///< tiles are visited in bands of this width, to stay in L2
  int clusters = 0;      ///< in the grid
  int splits = 1;        ///< split-K parts, none empty; 1 for a stack
};

/// out = (sum over steps of (a_step_scale * b_step_scale) * (a bᵀ)) * (row_scale * column_scale) +
/// bias, followed by `fusion`.
///
/// `out` is not empty, though K may be 0. Any of the four scale maps may be empty.
///
/// a and b may also both be bfloat16, or both float16. They then have no scales, and no ragged K.
/// The accumulation is `fast`, because the tensor cores sum such products in float32.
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
  /// The tile scheduler's atomic counter, zeroed. Null if each cluster has just one tile.
  std::uint32_t* tile_counter = nullptr;
  /// A grouped GEMM always has a tile counter, and never splits K. With ragged rows, clusters have
  /// one block and `out` is row-major.
  Ragged ragged = Ragged::none;
  Groups groups;
  /// If set, `a` is the kept codes of a sparse matrix, in e4m3. It has no step scales and no
  /// groups.
  Metadata metadata;
  View row_bias;  ///< [1, 1, M], in place of `bias`; only with metadata or the narrowest tile
  /// Only for a dense GEMM without groups that overwrites a row-major `out`. In FP8, it excludes
  /// `fast` accumulation.
  EpilogueFusion fusion = {};

  constexpr std::int64_t depth() const { return b.shape.columns; }
  /// A step takes as long in 16 bits as in FP8, so plans and schedules count K in bytes.
  constexpr std::int64_t depth_bytes() const { return depth() * element_bytes(b.dtype); }
  constexpr bool is_sparse() const { return static_cast<bool>(metadata); }
};

}  // namespace octavo
