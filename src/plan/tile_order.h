// The GEMM's tile schedules. They map a ticket, the linear work index that the tile scheduler
// draws, to a tile.
#pragma once

#include <algorithm>
#include <cstdint>

#include "plan/gemm_job.h"
#include "plan/layout.h"

namespace octavo {

/// One block's unit of work: an output tile and its range along K.
struct alignas(16) Tile {
  int steps = -1;      ///< along K
  int first_step = 0;  ///< only a tile that starts at 0 adds the bias
  int column = 0;      ///< in the output, and so a row of b
  int b_batch = 0;
  int a_batch = 0;
  int a_row = 0;
  int out_batch = 0;  ///< this and `out_row` index `TileOrder::destination`
  int out_row = 0;

  /// A value of `b_batch` that makes the tile zero, whatever the scales and the bias are.
  static constexpr int kBlank = -1;

  constexpr bool exists() const { return steps >= 0; }
};

/// A ticket stands for one tile for each block of a cluster. Tickets go through the output matrix
/// by matrix, or group by group. In each they run across a band of columns and then down it, so the
/// tiles in flight form a patch whose operands share the L2 cache. Every other band runs upwards,
/// and so starts on the rows that the previous band left in the cache.
class TileOrder {
 public:
  TileOrder() = default;

  constexpr explicit TileOrder(const GemmJob& job)
      : ragged_(job.ragged),
        groups_(job.groups),
        cluster_rows_(kGemmTileRows * job.plan.cluster_size),
        tile_columns_(job.plan.tile_columns),
        band_tiles_(job.plan.band_tiles),
        tickets_down_(has_ragged_rows(job.ragged)
                          ? job.groups.tiles
                          : static_cast<int>(ceil_div(job.out.shape.rows, cluster_rows_))),
        tickets_across_(static_cast<int>(ceil_div(job.out.shape.columns, tile_columns_))),
        tickets_(static_cast<std::uint32_t>(job.out.shape.batches) * job.plan.splits *
                 tickets_down_ * tickets_across_),
        steps_(static_cast<int>(ceil_div(job.depth_bytes(), step_length(job.is_sparse())))),
        split_steps_(ceil_div(steps_, job.plan.splits)),
        has_one_b_(job.b.shape.batches == 1) {}

  /// The number of tickets. Ragged rows need fewer: the spare ones come last, and have no tile.
  constexpr std::uint32_t tickets() const { return tickets_; }

  /// The tile of a cluster's first block. It doesn't exist once the tickets are used up.
  constexpr Tile tile(std::uint32_t ticket) const {
    if (ticket >= tickets_) return {};
    if (has_ragged_rows(ragged_)) return tile_of_ragged_rows(ticket);
    const std::uint32_t matrix_tickets = tickets_down_ * tickets_across_;
    const auto matrix = static_cast<int>(ticket / matrix_tickets);
    const auto [down, column] = place(ticket % matrix_tickets, tickets_down_);
    const int row = down * cluster_rows_;
    Tile tile{.steps = steps_, .column = column, .a_row = row, .out_batch = matrix, .out_row = row};
    if (ragged_ == Ragged::k) {
      const Group group = groups_.by_index[matrix];
      tile.first_step = group.first_tile;
      tile.steps = group.tiles();
    } else if (split_steps_ != steps_) {
      tile.first_step = matrix * split_steps_;
      tile.steps = std::min(steps_ - tile.first_step, split_steps_);
    } else {
      tile.a_batch = matrix;
      tile.b_batch = has_one_b_ ? 0 : matrix;
    }
    return tile;
  }

  /// The tile of a cluster's second block. After an odd last tile row, it lies below the output.
  static constexpr Tile below(Tile tile) {
    tile.a_row += kGemmTileRows;
    tile.out_row += kGemmTileRows;
    return tile;
  }

  /// The view that tiles are stored into. Stores are clipped only at its edges.
  ///
  /// A group's last tile must not spill into the next group. So for ragged rows, matrix e of the
  /// stack is the 128 rows of the output that end at row e, and a tile of n rows starts n above its
  /// lower edge. The first matrices begin before the output, but no tile does.
  static View destination(const GemmJob& job) {
    if (job.plan.splits > 1) return job.partial_sums;
    View out = job.out;
    if (!has_ragged_rows(job.ragged)) return out;
    const std::int64_t stride = out.shape.rows > 1 ? out.strides.row : out.shape.columns;
    out.data = static_cast<char*>(out.data) - kGemmTileRows * stride * element_bytes(out.dtype);
    out.shape = {out.shape.rows + 1, kGemmTileRows, out.shape.columns};
    out.strides = {stride, stride, 1};
    return out;
  }

 private:
  struct Place {
    int down;  ///< in tickets
    int column;
  };

  /// Where a ticket falls in a matrix that is `height` tickets high.
  constexpr Place place(std::uint32_t ticket, std::uint32_t height) const {
    const std::uint32_t band = ticket / (height * band_tiles_);
    const std::uint32_t in_band = ticket % (height * band_tiles_);
    const std::uint32_t first = band * band_tiles_;
    const auto width = std::min<std::uint32_t>(tickets_across_ - first, band_tiles_);
    const std::uint32_t down = band % 2 == 0 ? in_band / width : height - 1 - in_band / width;
    return {static_cast<int>(down), static_cast<int>(first + in_band % width) * tile_columns_};
  }

  constexpr Tile tile_of_ragged_rows(std::uint32_t ticket) const {
    const auto in_turn = static_cast<int>(ticket / tickets_across_);
    const Group group = groups_.by_tile[in_turn];
    if (!group.has_tile(in_turn)) return {};
    const auto [down, column] = place(ticket - group.first_tile * tickets_across_, group.tiles());
    const int row_tile = group.first_tile + down;
    const int row = group.first_row(row_tile);
    const int rows = std::min(group.end - row, int{kGemmTileRows});
    const bool is_rest = group.index == groups_.count;
    return {.steps = is_rest ? 0 : steps_,
            .column = column,
            .b_batch = is_rest ? Tile::kBlank : group.index,
            .a_row = ragged_ == Ragged::padded_rows ? row_tile * kGemmTileRows : row,
            .out_batch = row + rows,
            .out_row = kGemmTileRows - rows};
  }

  Ragged ragged_ = Ragged::none;
  Groups groups_;
  int cluster_rows_ = 0;
  int tile_columns_ = 0;
  int band_tiles_ = 0;
  int tickets_down_ = 0;
  int tickets_across_ = 0;
  std::uint32_t tickets_ = 0;
  int steps_ = 0;
  int split_steps_ = 0;
  bool has_one_b_ = false;
};

}  // namespace octavo
