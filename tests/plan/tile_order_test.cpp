#include "plan/tile_order.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <set>
#include <tuple>

namespace octavo::test {
namespace {

testing::AssertionResult visits_each_tile_once(Shape out, const GemmPlan& plan) {
  const DenseTileOrder order(out, 1, plan);
  std::set<std::tuple<int, int, int>> visited;
  for (std::uint32_t ticket = 0; ticket < order.tickets(); ++ticket) {
    for (int rank = 0; rank < plan.cluster_size; ++rank) {
      const auto [batch, row, column] = order.origin(ticket, rank);
      if (rank > 0 && row == round_up(out.rows, kGemmTileRows)) continue;
      const bool inside = batch >= 0 && batch < out.batches && row >= 0 && row < out.rows &&
                          column >= 0 && column < out.columns;
      const bool on_grid = row % kGemmTileRows == 0 && column % plan.tile_columns == 0;
      if (!inside || !on_grid || !visited.emplace(batch, row, column).second) {
        return testing::AssertionFailure() << "ticket " << ticket << " gives the stray or repeated "
                                           << batch << ", " << row << ", " << column;
      }
    }
  }
  const std::int64_t tiles =
      out.batches * ceil_div(out.rows, kGemmTileRows) * ceil_div(out.columns, plan.tile_columns);
  if (std::ssize(visited) == tiles) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "it visits " << visited.size() << " of " << tiles;
}

void expect_each_tile_once(const GemmPlan& plan) {
  for (const int batches : {1, 3}) {
    for (const int rows : {1, 128, 129, 256, 257, 1100}) {
      for (const int columns : {1, 64, 65, 256, 257, 2048, 2049, 4500}) {
        EXPECT_TRUE(visits_each_tile_once({batches, rows, columns}, plan))
            << batches << " x " << rows << " x " << columns << " in tiles of " << plan.tile_columns
            << ", clusters of " << plan.cluster_size << " and bands of " << plan.band_tiles;
      }
    }
  }
}

TEST(DenseTileOrder, VisitsEachTileOnce) {
  for (const int tile_columns : {64, 128, 192, 256}) {
    for (const int cluster_size : {1, 2}) {
      for (const int band_tiles : {1, 2, 3, 8, 32}) {
        expect_each_tile_once({tile_columns, cluster_size, band_tiles});
      }
    }
  }
}

TEST(DenseTileOrder, StacksAClustersTilesSoThatTheyShareB) {
  const DenseTileOrder order({2, 700, 900}, 1, {128, 2, 3});
  for (std::uint32_t ticket = 0; ticket < order.tickets(); ++ticket) {
    const TileOrigin upper = order.origin(ticket, 0);
    const TileOrigin lower = order.origin(ticket, 1);
    EXPECT_EQ(std::tuple(lower.batch, lower.row, lower.column),
              std::tuple(upper.batch, upper.row + kGemmTileRows, upper.column));
  }
}

TEST(DenseTileOrder, StartsEachBandOnTheRowWhereTheLastEnded) {
  constexpr int kTicketsInBand = 5 * 2;
  const DenseTileOrder order({1, 5 * 128, 7 * 64}, 1, {64, 1, 2});
  for (int band = 1; band < 4; ++band) {
    const TileOrigin first = order.origin(band * kTicketsInBand, 0);
    EXPECT_EQ(first.row, order.origin(band * kTicketsInBand - 1, 0).row);
    EXPECT_EQ(first.column, band * 2 * 64);
  }
}

TEST(DenseTileOrder, GivesEachStepToOneSplit) {
  const DenseTileOrder order({1, 128, 64}, 10 * kGemmStepLength + 1,
                             {.tile_columns = 64, .splits = 3});
  ASSERT_EQ(order.tickets(), 3);
  int next_step = 0;
  for (std::uint32_t ticket = 0; ticket < order.tickets(); ++ticket) {
    const TileOrigin tile = order.origin(ticket, 0);
    EXPECT_EQ(order.operands(tile).batch, 0);
    EXPECT_EQ(order.operands(tile).step, next_step);
    next_step += order.steps(tile);
  }
  EXPECT_EQ(next_step, 11);
}

TEST(DenseTileOrder, ReachesTheEndOfAHugeOutput) {
  const DenseTileOrder order({1, 1 << 20, 1 << 20}, 1, {256, 1, 1 << 12});
  const TileOrigin last = order.origin(order.tickets() - 1, 0);
  EXPECT_EQ(last.row, (1 << 20) - kGemmTileRows);
  EXPECT_EQ(last.column, (1 << 20) - 256);
}

}  // namespace
}  // namespace octavo::test
