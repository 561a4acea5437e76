// Walks over the 128 x 128 tiles of a job, whether or not its rows are grouped.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/regions.h"
#include "plan/groups.h"

namespace octavo::cpu {

/// Where a tile is read and written. Without groups, the three regions are the same.
struct TilePlace {
  Region from;     ///< in the input
  Region factors;  ///< in folds and given scales, which have a batch for each group
  Region to;       ///< in the outputs. The rows that it has beyond `from`'s are padding.
};

/// The rows that are in no group.
inline const Group& rest_of(const Groups& groups) { return groups.by_index[groups.count]; }

/// Calls `body(place)` for each tile, skipping rows in no group.
template <typename Body>
void for_each_tile(Shape input, const Groups& groups, int threads, const Body& body) {
  if (!groups) {
    return for_each_region({input}, threads,
                           [&](const Region& tile) { body(TilePlace{tile, tile, tile}); });
  }
  const Shape used{1, std::int64_t{rest_of(groups).first_tile} * kTileLength, input.columns};
  for_each_region({used}, threads, [&](const Region& to) {
    const auto tile = static_cast<int>(to.row / kTileLength);
    const Group& group = groups.by_tile[tile];
    const int row = group.first_row(tile);
    const int rows = std::min(kTileLength, group.end - row);
    body(TilePlace{{0, row, to.column, rows, to.columns},
                   {group.index, row, to.column, rows, to.columns},
                   to});
  });
}

}  // namespace octavo::cpu
