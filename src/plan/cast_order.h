// Which tile each block of a tile cast takes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "octavo/quantized.h"
#include "plan/divisor.h"

namespace octavo {

struct Element {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;

  constexpr Element transposed() const { return {batch, column, row}; }
};

/// Numbers the tiles of a stack strip by strip. A strip is a column of tiles if the scales go by
/// column, and otherwise a row of them, so it holds whole groups. There are under 2^31 tiles.
class StripOrder {
 public:
  StripOrder() = default;

  constexpr explicit StripOrder(Shape shape, Granularity granularity = Granularity::row)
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

/// Two blocks for each tile: one measures it, and a later one casts it while it is still in the L2
/// cache. Blocks start in order and every tile of a strip is measured by a block before any that
/// casts one, so a block never waits for one that has yet to start.
class TwoPassOrder {
 public:
  struct Task {
    std::uint32_t tile;
    bool measures;
  };

  TwoPassOrder() = default;

  /// `slack` is how many more tiles are begun before a strip's first is cast, to spare it the wait.
  constexpr TwoPassOrder(const StripOrder& order, std::uint32_t slack)
      : tiles_(static_cast<std::uint32_t>(order.tiles())),
        lead_(std::min(tiles_, order.strip_tiles() + slack)) {}

  constexpr Task task(std::uint32_t block) const {
    if (block < lead_) return {block, true};
    if (block >= 2 * tiles_ - lead_) return {block - tiles_, false};
    const std::uint32_t turn = block - lead_;
    return turn % 2 == 0 ? Task{turn / 2, false} : Task{lead_ + turn / 2, true};
  }

 private:
  std::uint32_t tiles_ = 0;
  std::uint32_t lead_ = 0;
};

}  // namespace octavo
