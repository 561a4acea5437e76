// The jobs that walk over the tiles of groups. The rest is poison in every input, and must still be
// poison in every output.
#include <cstdint>
#include <vector>

#include "harness/cast_forms.h"
#include "harness/device_test.h"
#include "harness/tile_results.h"

namespace octavo::test::grouped_tiles_test {
namespace {

struct Wanted {
  const char* name;
  unsigned parts;
};

constexpr Wanted kEverything{"folded tiles and sums", kTiles | kFolds | kSums};
constexpr Wanted kGiven{"given row scales", kGivenRows};
constexpr Wanted kBlocksAlone{"blocks", kBlocks};
constexpr Wanted kParts[] = {{"row tiles", kRowTiles},
                             {"column tiles", kColumnTiles},
                             {"folded row tiles", kRowTiles | kFolds},
                             {"folded column tiles", kColumnTiles | kFolds},
                             {"sums", kSums},
                             kEverything,
                             kGiven,
                             kBlocksAlone,
                             {"row tiles and blocks", kRowTiles | kBlocks},
                             {"given column scales", kGivenColumns}};

struct CastCase {
  std::int64_t columns;
  Wanted wanted = kEverything;
  DType dtype = DType::bfloat16;
  Layout layout = kAligned;
  int gathered_from = 0;  ///< the rows of x, if it is gathered
  bool spoiled = false;
};

class GroupedTiles : public OnEachDevice {
 protected:
  Verdict casts(const Grouping& grouping, const CastCase& c) {
    return in_case(join("cast_tiles of ", c.columns, " columns of ", c.dtype, " in ", c.layout,
                        c.gathered_from > 0 ? join(", gathered from ", c.gathered_from) : "",
                        c.spoiled ? ", with NaN" : "", "; for ", c.wanted.name, grouping),
                   [&] { return cast_and_compare(grouping, c); });
  }

  Verdict copies(const Grouping& grouping, std::int64_t columns, const Layout& from_layout,
                 const Layout& to_layout) {
    return in_case(join("copy_codes from ", from_layout, " to ", to_layout, grouping), [&] {
      const GroupTables tables(device(), grouping);
      const Shape shape{1, grouping.rows(), columns};
      const Tensor from(device(), random_.patterns(DType::e4m3, shape), from_layout);
      const Tensor to(device(), DType::e4m3, {1, grouping.padded_rows(), columns},
                      guarded(to_layout));
      backend()->copy_codes(from.view(), to.view(), tables.groups());
      return has_bits("the copy", to,
                      lengthened(grouping.pad(from.read()), grouping.padded_rows()));
    });
  }

  /// Integers, whose sum is exact in any order.
  Verdict sums(const Grouping& grouping, std::int64_t columns, DType dtype) {
    return in_case(join("sum_rows, with a batch of out for each group", grouping), [&] {
      const GroupTables tables(device(), grouping);
      const Array terms =
          random_.integers(DType::float32, {1, grouping.used_tiles(), columns}, 999);
      const Tensor x(device(), lengthened(terms, grouping.tiles()));
      const Tensor out(device(), dtype, {grouping.count(), 1, columns}, guarded(kShifted));
      backend()->sum_rows(x.view(), out.view(), tables.groups());
      Reals wanted(out.view().shape);
      for_each_index(terms.shape, [&](Index index) {
        const int group = grouping.group_of(grouping.row_at(index.row * kTileLength));
        wanted[{group, 0, index.column}] += terms.value(index);
      });
      return has_values("out", out, wanted);
    });
  }

 private:
  Verdict cast_and_compare(const Grouping& grouping, const CastCase& c) {
    const bool gathers = c.gathered_from > 0;
    const Shape shape{1, grouping.rows(), c.columns};
    Array drawn =
        random_.activations(c.dtype, gathers ? Shape{1, c.gathered_from, c.columns} : shape);
    if (c.spoiled) random_.spoil(drawn);
    const Tensor x(device(), gathers ? drawn : grouping.spoil_rest(drawn), c.layout);
    std::vector<std::int64_t> sources(gathers ? shape.rows : 0);
    for (std::int64_t& source : sources) source = random_.between(0, c.gathered_from - 1);
    const IndexVector source_rows(device(), sources);
    const GroupTables tables(device(), grouping);

    const Array values = gathers ? reference::gathered(drawn, sources) : x.read();
    const TileResults results(device(), c.wanted.parts, values, random_, &grouping);
    const Verdict counters = resets_counters(device(), [&](CounterReset reset) {
      backend()->cast_tiles({.x = x.view(),
                             .forms = results.for_job().forms,
                             .tile_column_sums = results.for_job().tile_column_sums,
                             .reset = reset,
                             .groups = tables.groups(),
                             .source_rows = source_rows.data()});
    });
    return counters & results.verdict("x");
  }
};

TEST_P(GroupedTiles, SmallCastsOfEachKind) {
  for (const Wanted& wanted : kParts) EXPECT_TRUE(casts(Grouping::small(), {136, wanted}));
}

TEST_P(GroupedTiles, SmallGatheredCasts) {
  int turn = 0;
  for (const Wanted& wanted : {kEverything, kGiven, kBlocksAlone}) {
    // x is shorter than the groups' rows, and then longer.
    for (const int tokens : {50, 700}) {
      const DType dtype = kFloatTypes[turn++ % 3];
      ASSERT_TRUE(
          casts(Grouping::small(), {tokens == 50 ? 136 : 24, wanted, dtype, kAligned, tokens}));
    }
  }
}

TEST_P(GroupedTiles, GatherInBandsFromALongSource) {
  if (device() == DeviceKind::cpu) GTEST_SKIP() << "only the GPU walks in bands";
  // Bands are two tiles wide, so the last has a spare one.
  for (const Wanted& wanted : {Wanted{"both forms", kTiles | kFolds}, kGiven}) {
    ASSERT_TRUE(casts(Grouping::small(), {264, wanted, DType::bfloat16, kAligned, 12000}));
  }
}

TEST_P(GroupedTiles, SmallCastsOfExtremeGroups) {
  for (const Grouping& grouping : Grouping::extremes()) {
    for (const Wanted& wanted : {kEverything, kGiven, kBlocksAlone}) {
      ASSERT_TRUE(casts(grouping, {16, wanted}));
    }
  }
}

TEST_P(GroupedTiles, CastAnyLayoutAndWidth) {
  constexpr int kWidths[] = {131, 1, 37, 7};
  int turn = 0;
  for (const Layout& layout : kInputLayouts) {
    // A repeated row would be the rest's poison.
    const Grouping grouping({83, 0, 129}, layout.lines == Layout::Lines::shared ? 0 : 5);
    for (const Wanted& wanted : {kEverything, turn % 4 == 0 ? kGiven : kBlocksAlone}) {
      ASSERT_TRUE(
          casts(grouping, {kWidths[(turn + turn / 4) % 4], wanted, kFloatTypes[turn % 3], layout}));
      ++turn;
    }
  }
}

TEST_P(GroupedTiles, CastLargeGroups) {
  EXPECT_TRUE(casts(Grouping::large(), {24}));
  EXPECT_TRUE(casts(Grouping::large(), {24, kGiven, DType::bfloat16, kPacked, 1000}));
  EXPECT_TRUE(casts(Grouping({130, 3}, 1), {520}));
}

TEST_P(GroupedTiles, ConfineNanToItsScaleTile) {
  for (const Wanted& wanted : {kEverything, kGiven, kBlocksAlone}) {
    ASSERT_TRUE(casts(Grouping({3, 131, 2}), {.columns = 136, .wanted = wanted, .spoiled = true}));
  }
}

TEST_P(GroupedTiles, SmallCopies) {
  for (const Layout& from : {kAligned, kAlignedColumns}) {
    for (const Layout& to : {kAlignedColumns, kAligned}) {
      ASSERT_TRUE(copies(Grouping::small(), 144, from, to));
    }
  }
  for (const Grouping& grouping : Grouping::extremes()) {
    ASSERT_TRUE(copies(grouping, 17, kAligned, kAlignedColumns));
  }
}

TEST_P(GroupedTiles, CopyBetweenAnyLayouts) {
  for (const Layout& from : kInputLayouts) {
    for (const Layout& to : {kAlignedColumns, kOdd}) {
      ASSERT_TRUE(copies(Grouping({83, 0, 129}, 5), random_.between(1, 140), from, to));
    }
  }
  ASSERT_TRUE(copies(Grouping::large(), 40, kAligned, kAlignedColumns));
}

TEST_P(GroupedTiles, SmallSums) {
  for (const DType dtype : kFloatTypes) {
    ASSERT_TRUE(sums(Grouping::small(), 131, dtype));
    ASSERT_TRUE(sums(Grouping::large(), 33, dtype));
  }
  for (const Grouping& grouping : Grouping::extremes()) {
    ASSERT_TRUE(sums(grouping, 1, DType::float32));
  }
}

TEST_P(GroupedTiles, MostGroups) {
  std::vector<int> sizes(kMaxGroups);
  for (int index = kMaxGroups - 1; index >= 0; index -= 97) sizes[index] = random_.between(1, 140);
  const Grouping grouping(sizes, 3);
  EXPECT_TRUE(casts(grouping, {1}));
  EXPECT_TRUE(copies(grouping, 1, kAligned, kAlignedColumns));
  EXPECT_TRUE(sums(grouping, 3, DType::float32));
}

OCTAVO_RUN_ON_EACH_DEVICE(GroupedTiles);

}  // namespace
}  // namespace octavo::test::grouped_tiles_test
