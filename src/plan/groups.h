// Rows that fall into groups of any size, which only the device knows.
//
// Each group is cut into tiles of 128 rows, of which the last may be short. A *padded* matrix gives
// every tile all 128 rows, so that no scale tile and no step of a product spans two groups:
//
//   rows      | group 0, 162 rows | group 2, 83 rows | rest
//   padded    | tile 0 | tile 1 ..| tile 2 ..........| never read
#pragma once

#include <cstdint>

#include "octavo/quantized.h"
#include "plan/layout.h"

namespace octavo {

inline constexpr int kMaxGroups = 4096;

/// A read-only vector of int32 or int64.
struct Indices {
  const void* data = nullptr;
  bool is_wide = false;
  std::int64_t count = 0;
  std::int64_t stride = 1;

  constexpr std::int64_t operator[](std::int64_t i) const {
    return is_wide ? static_cast<const std::int64_t*>(data)[i * stride]
                   : static_cast<const std::int32_t*>(data)[i * stride];
  }
};

struct alignas(16) Group {
  int index;
  int first_tile;
  int begin;  ///< its first row
  int end;

  constexpr int tiles() const { return ceil_div(end - begin, kTileLength); }
  constexpr bool has_tile(int tile) const { return tile < first_tile + tiles(); }
  constexpr int first_row(int tile) const { return begin + (tile - first_tile) * kTileLength; }
};

/// The groups' tables, on the device. The rows after the last group, the *rest*, count as group
/// number `count`.
struct Groups {
  int count = 0;              ///< 0 if the rows aren't grouped
  int tiles = 0;              ///< `max_tiles`; unused ones belong to the rest
  Group* by_index = nullptr;  ///< count + 1 entries
  Group* by_tile = nullptr;   ///< the group of each tile

  /// An upper bound on the number of tiles, however the rows are divided.
  template <typename Size>
  static constexpr Size max_tiles(const Size& rows, const std::type_identity_t<Size>& count) {
    return rows / kTileLength + count + 1;
  }

  constexpr explicit operator bool() const { return count > 0; }

  constexpr Shape padded(Shape shape) const {
    return count > 0 ? Shape{1, std::int64_t{tiles} * kTileLength, shape.columns} : shape;
  }
};

}  // namespace octavo
