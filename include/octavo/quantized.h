// FP8 data together with the scales that give it its real values.
#pragma once

#include <cstdint>

#include "octavo/view.h"

namespace octavo {

/// Which elements share a scale. Tiles and blocks at a matrix's edge are partial.
enum class Granularity : std::uint8_t {
  tensor,       ///< the whole stack
  row,          ///< a row
  column,       ///< a column
  row_tile,     ///< 1 row by 128 columns
  column_tile,  ///< 128 rows by 1 column
  block,        ///< 128 rows by 128 columns
};

inline constexpr int kTileLength = 128;

constexpr Granularity transposed(Granularity granularity) {
  switch (granularity) {
    case Granularity::row: return Granularity::column;
    case Granularity::column: return Granularity::row;
    case Granularity::row_tile: return Granularity::column_tile;
    case Granularity::column_tile: return Granularity::row_tile;
    default: return granularity;
  }
}

/// The shape of the scales of `data`.
constexpr Shape scale_shape(Shape data, Granularity granularity) {
  const std::int64_t tiles_down = (data.rows + kTileLength - 1) / kTileLength;
  const std::int64_t tiles_across = (data.columns + kTileLength - 1) / kTileLength;
  switch (granularity) {
    case Granularity::row: return {data.batches, data.rows, 1};
    case Granularity::column: return {data.batches, 1, data.columns};
    case Granularity::row_tile: return {data.batches, data.rows, tiles_across};
    case Granularity::column_tile: return {data.batches, tiles_down, data.columns};
    case Granularity::block: return {data.batches, tiles_down, tiles_across};
    default: return {1, 1, 1};
  }
}

/// An element's real value is its code in `data` times its group's float32 entry in `scale`.
struct QuantizedView {
  View data;
  View scale;
  Granularity granularity = Granularity::row;

  constexpr QuantizedView transposed() const {
    return {data.transposed(), scale.transposed(), octavo::transposed(granularity)};
  }
};

}  // namespace octavo
