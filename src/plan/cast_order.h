// Which tile each block of a tile cast takes.
#pragma once

#include <cstdint>

#include "octavo/quantized.h"
#include "plan/divisor.h"
#include "plan/layout.h"

namespace octavo {

struct Element {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;

  constexpr Element transposed() const { return {batch, column, row}; }
};

/// Numbers the tiles of a stack, of which there are fewer than 2^31, strip by strip. A strip is a
/// column of tiles if the scales go by column, and otherwise a row of them.
class CastOrder {
 public:
  CastOrder() = default;

  constexpr explicit CastOrder(Shape shape, Granularity granularity = Granularity::row)
      : runs_down_(granularity == Granularity::column) {
    const Shape tiles = scale_shape(shape, Granularity::block);
    strip_tiles_ = Divisor(static_cast<std::uint32_t>(runs_down_ ? tiles.rows : tiles.columns));
    matrix_strips_ = Divisor(static_cast<std::uint32_t>(runs_down_ ? tiles.columns : tiles.rows));
    tiles_ = tiles.elements();
  }

  constexpr std::int64_t tiles() const { return tiles_; }
  constexpr std::uint32_t strip_tiles() const { return strip_tiles_.value(); }
  constexpr std::int64_t strips() const { return tiles_ / strip_tiles(); }
  constexpr std::uint32_t strip(std::uint32_t tile) const { return strip_tiles_.quotient(tile); }

  constexpr Element origin(std::uint32_t tile) const {
    const std::uint32_t along = strip_tiles_.remainder(tile);
    const std::uint32_t aside = matrix_strips_.remainder(strip(tile));
    return {matrix_strips_.quotient(strip(tile)),
            std::int64_t{runs_down_ ? along : aside} * kTileLength,
            std::int64_t{runs_down_ ? aside : along} * kTileLength};
  }

 private:
  bool runs_down_ = false;
  Divisor strip_tiles_;
  Divisor matrix_strips_;
  std::int64_t tiles_ = 0;
};

/// A CastOrder for blocks that each take two neighbouring tiles of a strip. A strip's last block
/// may find its second tile outside the matrix.
class PairOrder {
 public:
  constexpr PairOrder(Shape shape, Granularity granularity)
      : runs_down_(granularity == Granularity::column),
        pairs_({shape.batches, ceil_div(shape.rows, runs_down_ ? 2 : 1),
                ceil_div(shape.columns, runs_down_ ? 1 : 2)},
               granularity) {}

  constexpr std::int64_t blocks() const { return pairs_.tiles(); }
  constexpr std::uint32_t strip_blocks() const { return pairs_.strip_tiles(); }
  constexpr std::int64_t strips() const { return pairs_.strips(); }
  constexpr std::uint32_t strip(std::uint32_t block) const { return pairs_.strip(block); }

  /// Of the block's first tile.
  constexpr Element origin(std::uint32_t block) const {
    const auto [batch, row, column] = pairs_.origin(block);
    return runs_down_ ? Element{batch, 2 * row, column} : Element{batch, row, 2 * column};
  }

 private:
  bool runs_down_;
  CastOrder pairs_;
};

}  // namespace octavo
