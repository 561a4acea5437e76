// Keeps a token with a massive activation from coarsening the other tokens' share of dW.
//
// Under `rowwise`, dW = cast(Gᵀ · sx) Xq, and 128 tokens share one scale of that cast. A token
// whose sx is far above its neighbours' would round them all to zero. So its fold is capped, the
// product gives only a fraction of its share, and the rest is added in float32, from the same
// codes:
//
//   dW = cast(Gᵀ · fold) Xq  +  Σ over outliers m of (sx[m] / fold[m] - 1) cast(..)[:, m] Xq[m, :]
#pragma once

#include <cstdint>

#include "numerics/scale_rule.h"
#include "plan/groups.h"
#include "plan/scale_map.h"

namespace octavo {

/// A fold is capped at this many times its tile's median, to keep the median token's codes normal.
inline constexpr float kMaxFoldRatio = 0x1p10F;
/// A fold is at least this fraction of its scale, or the outlier's own gradient rounds to zero.
inline constexpr float kMinFoldFraction = 0x1p-20F;

/// A token's capped scale. Scales are powers of two, and so is the result. NaN stays NaN.
OCTAVO_HOST_DEVICE float capped_fold(float scale, float median) {
  const float cap = median * kMaxFoldRatio;
  const float min_fold = scale * kMinFoldFraction;
  const bool is_outlier = scale > cap && scale > kMinScale;
  if (!is_outlier) return scale;
  return cap > min_fold ? cap : min_fold;
}

/// The outliers' tables on the device, indexed by a token's place on dW's K axis, which is padded
/// if there are groups.
struct Outliers {
  static constexpr int kTokensPerMask = 32;
  static constexpr int kMasksPerTile = kTileLength / kTokensPerMask;

  std::int64_t tiles = 0;
  std::uint32_t* masks = nullptr;  ///< a bit for each place, set for an outlier
  float* excess = nullptr;         ///< scale / fold - 1; written for outliers only

  constexpr explicit operator bool() const { return tiles > 0; }
};

struct Interval {
  std::int64_t begin;
  std::int64_t end;
};

/// Caps the folds of each tile of 128 tokens relative to the tile's lower median. All-zero rows are
/// usually padding, so the median ignores them.
struct FindOutliersJob {
  ScaleMap scales;  ///< one for each token
  std::int64_t tokens = 0;
  Groups groups;
  float* folds = nullptr;  ///< contiguous; not written for rows in no group
  Outliers outliers;

  constexpr Interval tokens_of(std::int64_t tile) const {
    std::int64_t begin = tile * kTileLength;
    std::int64_t end = tokens;
    if (groups) {
      const Group group = groups.by_tile[tile];
      if (group.index == groups.count) return {0, 0};
      begin = group.first_row(static_cast<int>(tile));
      end = group.end;
    }
    return {begin, end < begin + kTileLength ? end : begin + kTileLength};
  }
};

/// out += a diag(excess) bᵀ, for the operands of the product that has just written `out`.
struct AddOutliersJob {
  View a;  ///< [1, N, places] in e4m3
  View b;  ///< [1, K, places] in e4m3
  ScaleMap a_scales;
  ScaleMap b_scales;
  View out;  ///< [groups or 1, N, K], of any strides
  Groups groups;
  Outliers outliers;

  constexpr Interval masks_of(std::int64_t batch) const {
    if (!groups) return {0, outliers.tiles * Outliers::kMasksPerTile};
    const Group group = groups.by_index[batch];
    const std::int64_t first = group.first_tile;
    return {first * Outliers::kMasksPerTile, (first + group.tiles()) * Outliers::kMasksPerTile};
  }

  constexpr AddOutliersJob transposed() const {
    return {b, a, b_scales, a_scales, out.transposed(), groups, outliers};
  }
};

}  // namespace octavo
