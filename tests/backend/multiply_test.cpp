// Every plan of the product, forced.
//
// Codes are small integers and scales are powers of two. No sum of codes reaches 2^13, so even the
// tensor cores add exactly, and any difference from float64 is an element in the wrong place.
#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "harness/device_test.h"
#include "harness/reference.h"
#include "plan/tile_order.h"

namespace octavo::test {
namespace {

constexpr int kLargestA = 3;
constexpr int kLargestB = 1;
constexpr int kLongK = 17 * kGemmStepLength + 40;  // wraps the rings of stages and of scales
static_assert(kLargestA * kLargestB * kLongK < 1 << 13);

constexpr std::pair<DType, DType> kTypePairs[] = {
    {DType::e4m3, DType::e4m3}, {DType::e5m2, DType::e4m3}, {DType::e4m3, DType::e5m2}};

using MaybeScales = std::optional<Granularity>;

struct Case {
  Shape out;
  std::int64_t k = 0;
  bool shares_b = false;
  int most_clusters = 1 << 20;  ///< with fewer than the tickets, they come from a counter
  int band_tiles = 1;
  int splits = 1;
  bool adds_to_out = false;
  DType a_dtype = DType::e4m3;
  DType b_dtype = DType::e4m3;
  DType out_dtype = DType::float32;
  Layout out_layout = kAligned;
  std::optional<DType> bias = {};
  bool has_batches_of_bias = false;
  Layout bias_layout = kPacked;
  MaybeScales a_step = {};
  MaybeScales b_step = {};
  MaybeScales row = {};
  MaybeScales column = {};
  Layout scale_layout = kPackedColumns;
};

template <typename Value>
std::string or_none(const std::optional<Value>& value) {
  return value ? join(*value) : "none";
}

int count_tickets(const Case& c, const GemmPlan& plan) {
  GemmJob job;
  job.a.shape = {c.out.batches, c.out.rows, c.k};
  job.out.shape = c.out;
  job.plan = plan;
  return static_cast<int>(TileOrder(job).tickets());
}

std::string describe(const Case& c, const GemmPlan& plan) {
  return join("out ", c.out, ", K ", c.k, ", ", c.a_dtype, " x ", c.b_dtype,
              c.shares_b ? ", shared b" : "", "; ", count_tickets(c, plan), " tickets, ",
              plan.clusters, " clusters, bands of ", plan.band_tiles, ", ", c.splits, " splits",
              c.adds_to_out ? ", added to out" : "", "\n  scales in ", c.scale_layout, ": a_step ",
              or_none(c.a_step), ", b_step ", or_none(c.b_step), ", row ", or_none(c.row),
              ", column ", or_none(c.column), "\n  bias ", or_none(c.bias),
              c.has_batches_of_bias ? " for each batch" : "", " in ", c.bias_layout, "; out in ",
              c.out_layout);
}

/// The device, the tile's columns and the cluster's size.
using Instance = std::tuple<DeviceKind, int, int>;

class Multiply : public DeviceTest, public testing::WithParamInterface<Instance> {
 protected:
  DeviceKind device() const override { return std::get<0>(GetParam()); }

  /// The simplest cases come first, so that the first failure is the one that tells most.
  void check_all_cases(Accumulation accumulation) {
    accumulation_ = accumulation;
    const int tile = std::get<1>(GetParam());
    const int cluster_rows = kGemmTileRows * std::get<2>(GetParam());
    for (const auto& [a_dtype, b_dtype] : kTypePairs) {
      Case plain{.out = {1, cluster_rows, tile}, .k = 128, .a_dtype = a_dtype, .b_dtype = b_dtype};
      if (accumulation == Accumulation::scaled) plain.a_step = Granularity::row_tile;
      ASSERT_TRUE(is_exact(plain));
    }
    const Case sizes[] = {
        {.out = {1, 130, tile + 8}, .k = kLongK},
        {.out = {1, 520, 2 * tile + 20}, .k = 136, .most_clusters = 2},
        {.out = {3, 129, tile + 1}, .k = 33, .most_clusters = 3},
        {.out = {5, 9, 23}, .k = 5 * 128, .shares_b = true, .most_clusters = 2},
        {.out = {1, 1, 1}, .k = 1},
        {.out = {3, 37, tile + 9}, .k = 0, .most_clusters = 2},
        {.out = {1, 130, tile + 3}, .k = kLongK, .splits = 2},
        {.out = {1, 17, 40},
         .k = 5 * 128 - 1,
         .most_clusters = 2,
         .splits = 3,
         .adds_to_out = true},
        {.out = {2, 131, tile + 16}, .k = 130, .most_clusters = 2, .adds_to_out = true},
        {.out = {1, 33, tile + 1}, .k = 16, .adds_to_out = true},
    };
    for (int size = 0; size < std::ssize(sizes); ++size) {
      for (int pair = 0; pair < std::ssize(kTypePairs); ++pair) {
        ASSERT_TRUE(is_exact(vary(sizes[size], size, pair)));
      }
    }
  }

  /// Columns of whole pieces of 16 bytes come first, which TMA can store if they are aligned.
  void check_column_major_outputs() {
    constexpr Accumulation kAccumulations[] = {Accumulation::promoted, Accumulation::scaled,
                                               Accumulation::fast};
    const int tile = std::get<1>(GetParam());
    const int cluster_rows = kGemmTileRows * std::get<2>(GetParam());
    ASSERT_TRUE(is_exact({.out = {1, cluster_rows, tile}, .k = 32, .out_layout = kAlignedColumns}));
    const Case sizes[] = {{.out = {1, 264, tile + 5}, .k = 20, .most_clusters = 2},
                          {.out = {2, 136, 21}, .k = 130, .most_clusters = 2, .adds_to_out = true},
                          {.out = {1, 24, tile + 3}, .k = 300, .splits = 2},
                          {.out = {1, 131, 9}, .k = 300, .splits = 3, .adds_to_out = true},
                          {.out = {3, 19, tile + 8}, .k = 0},
                          {.out = {1, 1, 40}, .k = 16}};
    for (int size = 0; size < std::ssize(sizes); ++size) {
      for (int pair = 0; pair < std::ssize(kTypePairs); ++pair) {
        // The turn moves with the instance, so that together they cover more.
        const int turn = size + pair + tile / 64;
        accumulation_ = kAccumulations[(turn + size) % 3];
        Case c = vary(sizes[size], size, pair);
        c.out_layout = turn % 3 == 0 ? kOddColumns : kAlignedColumns;
        ASSERT_TRUE(is_exact(c));
      }
    }
  }

 private:
  /// Each size and each pair of types meets every output dtype and every width of band.
  Case vary(Case c, int size, int pair) {
    constexpr int kBandTiles[] = {1, 2, 8};
    constexpr MaybeScales kConstantAlongK[] = {Granularity::row, Granularity::tensor,
                                               Granularity::row, std::nullopt};
    constexpr std::pair<MaybeScales, MaybeScales> kSteps[] = {
        {Granularity::row_tile, Granularity::block},
        {Granularity::row_tile, std::nullopt},
        {Granularity::block, Granularity::block},
        {std::nullopt, Granularity::block}};
    const int turn = 3 * size + pair;
    std::tie(c.a_dtype, c.b_dtype) = kTypePairs[pair];
    c.out_dtype = kFloatTypes[(size + pair) % 3];
    c.band_tiles = kBandTiles[(size + 2 * pair) % 3];
    c.out_layout = turn % 2 == 0 ? kAligned : random_.pick(kRowMajorLayouts);
    if (turn % 4 != 3) c.bias = random_.pick(kFloatTypes);
    c.has_batches_of_bias = pair != 0;
    c.bias_layout = turn % 5 == 4 ? kScattered : random_.pick(kRowMajorLayouts);
    if (accumulation_ == Accumulation::scaled) std::tie(c.a_step, c.b_step) = kSteps[turn % 4];
    c.row = random_.pick(kConstantAlongK);
    c.column = random_.pick(kConstantAlongK);
    c.scale_layout = random_.pick(kScaleLayouts);
    return c;
  }

  Verdict is_exact(const Case& c) {
    GemmPlan plan{std::get<1>(GetParam()), std::get<2>(GetParam()), c.band_tiles};
    plan.splits = c.splits;
    plan.clusters = std::min(c.most_clusters, count_tickets(c, plan));
    return in_case(describe(c, plan), [&] { return multiply_and_compare(c, plan); });
  }

  Verdict multiply_and_compare(const Case& c, const GemmPlan& plan) {
    std::vector<Tensor> inputs;
    const auto upload = [&](const Array& array, const Layout& layout) {
      return inputs.emplace_back(device(), array, layout).view();
    };
    const auto scale = [&](Reals& operand, MaybeScales granularity) {
      if (!granularity) return ScaleMap{};
      const Array scales = random_.powers_of_two(scale_shape(operand.shape, *granularity), -1, 1);
      operand = reference::scaled(std::move(operand), scales, *granularity);
      return ScaleMap::of(upload(scales, c.scale_layout), *granularity);
    };

    const Shape b_shape{c.shares_b ? 1 : c.out.batches, c.out.columns, c.k};
    const Array a_codes = random_.integers(c.a_dtype, {c.out.batches, c.out.rows, c.k}, kLargestA);
    const Array b_codes = random_.integers(c.b_dtype, b_shape, kLargestB);
    Reals a = reference::values(a_codes);
    Reals b = reference::values(b_codes);
    const Array before = random_.integers(c.out_dtype, c.out, 100);
    const Tensor out = c.adds_to_out ? Tensor(device(), before, guarded(c.out_layout))
                                     : Tensor(device(), c.out_dtype, c.out, guarded(c.out_layout));
    const Tensor partial_sums(device(), DType::float32,
                              {c.splits, c.out.rows, round_up(c.out.columns, kPartialSumColumns)},
                              kPacked);
    GemmJob job{.a = upload(a_codes, kAligned),
                .b = upload(b_codes, kAligned),
                .out = out.view(),
                .bias = {},
                .a_step_scale = scale(a, c.a_step),
                .b_step_scale = scale(b, c.b_step),
                .row_scale = scale(a, c.row),
                .column_scale = scale(b, c.column),
                .accumulation = accumulation_,
                .adds_to_out = c.adds_to_out,
                .plan = plan,
                .partial_sums = partial_sums.view(),
                .groups = {}};
    Reals wanted = reference::product(a, b);
    if (c.bias) {
      const Array bias = random_.integers(
          *c.bias, {c.has_batches_of_bias ? b_shape.batches : 1, 1, c.out.columns}, 100);
      job.bias = upload(bias, c.bias_layout);
      wanted = reference::biased(std::move(wanted), reference::values(bias));
    }
    if (c.adds_to_out) wanted = reference::added(before, std::move(wanted));
    if (plan.clusters < count_tickets(c, plan)) {
      const Array zero(DType::float32, {1, 1, 1});
      job.tile_counter = static_cast<std::uint32_t*>(upload(zero, kPacked).data);
    }
    backend()->multiply(job);
    return has_values("out", out, wanted);
  }

  Accumulation accumulation_ = Accumulation::promoted;
};

TEST_P(Multiply, Fast) { check_all_cases(Accumulation::fast); }
TEST_P(Multiply, Promoted) { check_all_cases(Accumulation::promoted); }
TEST_P(Multiply, Scaled) { check_all_cases(Accumulation::scaled); }
TEST_P(Multiply, ColumnMajorOutputs) { check_column_major_outputs(); }

std::string instance_name(const testing::TestParamInfo<Instance>& instance) {
  const auto [device, tile_columns, cluster_size] = instance.param;
  return join(name_of(device), "_Tile", tile_columns, "_Cluster", cluster_size);
}

INSTANTIATE_TEST_SUITE_P(, Multiply,
                         testing::Combine(testing::Values(DeviceKind::cpu, DeviceKind::cuda),
                                          testing::Values(64, 128, 192, 256),
                                          testing::Values(1, 2)),
                         instance_name);

}  // namespace
}  // namespace octavo::test
