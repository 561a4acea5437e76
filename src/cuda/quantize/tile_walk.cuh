// Which tile a block takes, whether or not the rows are grouped.
#pragma once

#include <algorithm>

#include "cuda/quantize/patch.cuh"
#include "plan/groups.h"

namespace octavo::cuda {

/// A grouped tile is read where its rows lie, and written where they would lie if padded.
struct TilePlace {
  Element written;
  Element read;
  std::int64_t group;
  std::int64_t rows_end;  ///< from here on, rows read as zeros
  bool is_grouped;

  static constexpr TilePlace ungrouped(Element tile, Shape shape) {
    return {tile, tile, 0, shape.rows, false};
  }

  constexpr bool exists() const { return read.row < rows_end; }

  /// Where folds and given scales are read.
  constexpr Element read_scales() const {
    return {is_grouped ? group : read.batch, read.row, read.column};
  }

  constexpr Shape clip(Shape shape) const {
    return {shape.batches, is_grouped ? rows_end : shape.rows, shape.columns};
  }

  constexpr TiledView clip(TiledView input) const {
    input.view.shape = clip(input.view.shape);
    return input;
  }
};

/// How far ahead a kernel with one input prefetches. At three times this distance, L2 evicts
/// tiles before they are used.
inline constexpr std::uint32_t kBlocksAhead = 128;

class TileWalk {
 public:
  TileWalk(Shape shape, const Groups& groups)
      : shape_(shape), groups_(groups), order_(groups.padded(shape)) {}

  /// For a source whose rows are gathered into groups, and so read many times. It goes down one
  /// band of columns after another, each narrow enough to stay in L2 while the outputs stream past.
  static TileWalk in_bands(const View& source, const Groups& groups) {
    constexpr std::int64_t kResidentBytes = 8 << 20;
    const std::int64_t across = ceil_div(source.shape.columns, kTileLength);
    const std::int64_t strip_bytes = source.shape.rows * kTileLength * element_bytes(source.dtype);
    const std::int64_t bands =
        ceil_div(across, std::max<std::int64_t>(kResidentBytes / strip_bytes, 1));
    TileWalk walk(source.shape, groups);
    walk.band_columns_ = static_cast<int>(ceil_div(across, bands)) * kTileLength;
    walk.order_ = CastOrder({bands, groups.padded(source.shape).rows, walk.band_columns_});
    return walk;
  }

  constexpr Shape shape() const { return shape_; }
  Grid grid() const { return {.blocks = order_.tiles(), .threads = kTileThreads}; }

  /// This block's tile. With groups, this and `ahead` read global memory.
  template <bool Grouped>
  __device__ TilePlace own() const {
    return place<Grouped>(blockIdx.x);
  }

  /// A later block's tile, to be prefetched. The last blocks get their own.
  template <bool Grouped>
  __device__ TilePlace ahead(std::uint32_t blocks = kBlocksAhead) const {
    return place<Grouped>(blockIdx.x + (blocks < gridDim.x - blockIdx.x ? blocks : 0));
  }

 private:
  template <bool Grouped>
  __device__ TilePlace place(std::uint32_t block) const {
    const Element tile = order_.origin(block);
    if constexpr (!Grouped) return TilePlace::ungrouped(tile, shape_);
    const auto row_tile = static_cast<int>(tile.row / kTileLength);
    const Group group = groups_.by_tile[row_tile];
    const std::int64_t column = tile.batch * band_columns_ + tile.column;
    return {{0, tile.row, column},
            {0, group.first_row(row_tile), column},
            group.index,
            group.index < groups_.count && column < shape_.columns ? group.end : 0,
            true};
  }

  Shape shape_;
  Groups groups_;
  CastOrder order_;  ///< with bands, each is a matrix of its stack
  int band_columns_ = 0;
};

}  // namespace octavo::cuda
