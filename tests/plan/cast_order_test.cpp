#include "plan/cast_order.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <set>
#include <tuple>

namespace octavo::test::cast_order_test {
namespace {

TEST(Divisor, AgreesWithDivisionAroundMultiplesUpToTheLimit) {
  constexpr std::uint32_t kLimit = 1U << 31;
  for (std::uint64_t wide = 1; wide <= kLimit; wide += 1 + wide / 300) {
    const auto value = static_cast<std::uint32_t>(wide);
    const Divisor divisor(value);
    const std::uint32_t last_multiple = (kLimit - 1) / value * value;
    for (const std::uint32_t near :
         {0U, value - 1, value, last_multiple - 1, last_multiple, kLimit - 1}) {
      const std::uint32_t number = near % kLimit;
      ASSERT_EQ(divisor.quotient(number), number / value) << number << " / " << value;
      ASSERT_EQ(divisor.remainder(number), number % value) << number << " % " << value;
    }
  }
}

TEST(CastOrder, VisitsEachTileOnceAndEachGroupWithinOneStrip) {
  const Shape shape{3, 5 * 128 - 1, 6 * 128 + 1};
  for (const Granularity granularity : {Granularity::row, Granularity::column}) {
    const CastOrder order(shape, granularity);
    const bool by_row = granularity == Granularity::row;
    ASSERT_EQ(order.tiles(), 3 * 5 * 7);
    ASSERT_EQ(order.strips(), by_row ? 3 * 5 : 3 * 7);
    std::set<std::tuple<std::int64_t, std::int64_t, std::int64_t>> seen;
    for (std::uint32_t tile = 0; tile < order.tiles(); ++tile) {
      const Element at = order.origin(tile);
      const Element first = order.origin(order.strip(tile) * order.strip_tiles());
      EXPECT_TRUE(at.batch < shape.batches && at.row < shape.rows && at.column < shape.columns);
      EXPECT_TRUE(seen.emplace(at.batch, at.row, at.column).second);
      EXPECT_EQ(at.batch, first.batch);
      EXPECT_EQ(by_row ? at.row : at.column, by_row ? first.row : first.column);
    }
  }
}

TEST(PairOrder, GivesEachBlockTheNextTwoTilesOfItsStrip) {
  const Shape shape{3, 4 * 128, 6 * 128 + 1};
  for (const Granularity granularity : {Granularity::row, Granularity::column}) {
    const CastOrder tiles(shape, granularity);
    const PairOrder pairs(shape, granularity);
    ASSERT_EQ(pairs.strips(), tiles.strips());
    ASSERT_EQ(pairs.strip_blocks(), granularity == Granularity::row ? 4 : 2);
    for (std::uint32_t block = 0; block < pairs.blocks(); ++block) {
      const Element at = pairs.origin(block);
      const Element wanted =
          tiles.origin(pairs.strip(block) * tiles.strip_tiles() + block % pairs.strip_blocks() * 2);
      EXPECT_EQ(std::tie(at.batch, at.row, at.column),
                std::tie(wanted.batch, wanted.row, wanted.column));
    }
  }
}

}  // namespace
}  // namespace octavo::test::cast_order_test
