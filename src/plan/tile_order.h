// The order in which a product's tiles are handed out.
#pragma once

#include <cstdint>

#include "plan/gemm_job.h"
#include "plan/layout.h"

namespace octavo {

/// The first element of a tile of the output. With a split K, `batch` is the number of the split.
struct TileOrigin {
  int batch;
  int row;
  int column;
};

/// Where a tile starts to read: a row of a, a row of b and a step along K.
struct OperandOrigin {
  int batch;
  int row;
  int column;
  int step;
};

/// A ticket stands for one tile for each block of a cluster. Tickets run across a band of columns
/// and then down it, so the tiles in flight form a patch whose operands share the L2 cache. Every
/// other band runs upwards, and so starts on the rows that the last one left there.
class DenseTileOrder {
 public:
  DenseTileOrder() = default;

  constexpr DenseTileOrder(Shape out, std::int64_t k, const GemmPlan& plan)
      : cluster_rows_(kGemmTileRows * plan.cluster_size),
        tile_columns_(plan.tile_columns),
        band_tiles_(plan.band_tiles),
        tickets_down_(static_cast<std::uint32_t>(ceil_div(out.rows, cluster_rows_))),
        tickets_across_(static_cast<std::uint32_t>(ceil_div(out.columns, tile_columns_))),
        tickets_(static_cast<std::uint32_t>(out.batches) * plan.splits * tickets_down_ *
                 tickets_across_),
        steps_(static_cast<int>(ceil_div(k, kGemmStepLength))),
        split_steps_(ceil_div(steps_, plan.splits)) {}

  constexpr std::uint32_t tickets() const { return tickets_; }

  /// With an odd number of tile rows, the last cluster's second tile lies below the output.
  constexpr TileOrigin origin(std::uint32_t ticket, std::uint32_t rank_in_cluster) const {
    const std::uint32_t in_matrix = ticket % (tickets_down_ * tickets_across_);
    const std::uint32_t band = in_matrix / (tickets_down_ * band_tiles_);
    const std::uint32_t in_band = in_matrix % (tickets_down_ * band_tiles_);
    const std::uint32_t remaining = tickets_across_ - band * band_tiles_;
    const std::uint32_t width = remaining < band_tiles_ ? remaining : band_tiles_;
    const std::uint32_t down =
        band % 2 == 0 ? in_band / width : tickets_down_ - 1 - in_band / width;
    return {static_cast<int>(ticket / (tickets_down_ * tickets_across_)),
            static_cast<int>(down * cluster_rows_ + rank_in_cluster * kGemmTileRows),
            static_cast<int>((band * band_tiles_ + in_band % width) * tile_columns_)};
  }

  constexpr OperandOrigin operands(TileOrigin tile) const {
    if (split_steps_ == steps_) return {tile.batch, tile.row, tile.column, 0};
    return {0, tile.row, tile.column, tile.batch * split_steps_};
  }

  constexpr int steps(TileOrigin tile) const {
    const int left = steps_ - operands(tile).step;
    return left < split_steps_ ? left : split_steps_;
  }

 private:
  std::uint32_t cluster_rows_ = 0;
  std::uint32_t tile_columns_ = 0;
  std::uint32_t band_tiles_ = 0;
  std::uint32_t tickets_down_ = 0;
  std::uint32_t tickets_across_ = 0;
  std::uint32_t tickets_ = 0;
  int steps_ = 0;
  int split_steps_ = 0;
};

}  // namespace octavo
