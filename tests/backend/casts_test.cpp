// What the layers ask of the cast jobs, and `quantize` doesn't: two forms, folds, sums and resets.
#include <cstdint>
#include <string>
#include <vector>

#include "harness/cast_forms.h"
#include "harness/device_test.h"
#include "harness/reference.h"
#include "plan/row_cast_plan.h"

namespace octavo::test::casts_test {
namespace {

constexpr Shape kShapes[] = {{1, 128, 128}, {1, 1, 1}, {1, 17, 144}, {1, 129, 257}, {2, 260, 40}};

/// Which of a tile cast's three results are wanted.
struct Results {
  bool row_tiles;
  bool column_tiles;
  bool sums;
};

struct GradientCase {
  Shape shape;
  DType dtype;
  Layout layout = kAligned;
  Results results = {true, true, true};
  int fold_exponent = -8;
  bool spoiled = false;
  bool folds_powers_of_two = true;
};

class Casts : public OnEachDevice {
 protected:
  Verdict casts_gradient(const GradientCase& c) {
    const auto [row_tiles, column_tiles, sums] = c.results;
    const std::string description =
        join("x ", c.dtype, ' ', c.shape, " in ", c.layout, c.spoiled ? ", with NaN" : "",
             "; folds near 2^", c.fold_exponent, "; makes", row_tiles ? " row tiles" : "",
             column_tiles ? " column tiles" : "", sums ? " sums" : "");
    return in_case(description, [&] { return cast_gradient_and_compare(c); });
  }

 private:
  /// The job of the rowwise recipe's backward pass.
  Verdict cast_gradient_and_compare(const GradientCase& c) {
    constexpr DType kFp8 = DType::e4m3;
    constexpr ScaleRule kRule = ScaleRule::for_layers(kFp8);
    Array drawn = random_.activations(c.dtype, c.shape);
    if (c.spoiled) random_.spoil(drawn);
    const Tensor x(device(), drawn, c.layout);
    const Array values = x.read();

    struct Form {
      Granularity fold_granularity;
      Tensor fold;
      QuantizedTensor out;
    };
    std::vector<Form> forms;
    TileCastJob job = tile_cast(x, {});
    const auto add_form = [&](Granularity tiles, Granularity by, Layout codes, Layout scales) {
      const auto draw = c.folds_powers_of_two ? &Random::powers_of_two : &Random::scales;
      const Array fold =
          (random_.*draw)(scale_shape(c.shape, by), c.fold_exponent - 3, c.fold_exponent + 3);
      const Form& form = forms.emplace_back(
          Form{by, Tensor(device(), fold),
               QuantizedTensor::poisoned(device(), kFp8, c.shape, tiles, codes, scales)});
      CastForm& added =
          job.forms.add(local_form(form.out, kRule, ScaleMap::of(form.fold.view(), by)));
      added.folds_powers_of_two = c.folds_powers_of_two;
    };
    if (c.results.row_tiles) {
      add_form(Granularity::row_tile, Granularity::column, kAligned, kPackedColumns);
    }
    if (c.results.column_tiles) {
      add_form(Granularity::column_tile, Granularity::row, kAlignedColumns, kPacked);
    }
    const Tensor sums(device(), DType::float32, scale_shape(c.shape, Granularity::column_tile));
    if (c.results.sums) job.tile_column_sums = static_cast<float*>(sums.view().data);

    backend()->cast_tiles(job);
    Verdict verdict = c.results.sums ? has_tile_sums(sums, values) : testing::AssertionSuccess();
    for (const auto& [by, fold, out] : forms) {
      const Array product = folded(values, fold.read(), by);
      verdict = verdict & has_bits(join(out.granularity), out,
                                   reference::quantize(product, kFp8, out.granularity, kRule));
    }
    return verdict;
  }
};

TEST_P(Casts, MakeTwoFoldedFormsAndSumsFromOneRead) {
  for (const Shape shape : kShapes) {
    for (const DType dtype : kFloatTypes) ASSERT_TRUE(casts_gradient({shape, dtype}));
  }
}

TEST_P(Casts, FoldAnyScales) {
  for (const DType dtype : kFloatTypes) {
    ASSERT_TRUE(
        casts_gradient({.shape = {1, 131, 150}, .dtype = dtype, .folds_powers_of_two = false}));
  }
}

TEST_P(Casts, ReadAGradientOfAnyLayout) {
  for (const Layout& layout : kInputLayouts) {
    ASSERT_TRUE(casts_gradient({{1, 131, 150}, random_.pick(kFloatTypes), layout}));
  }
}

TEST_P(Casts, MakeAnyPartOfTheResults) {
  for (int parts = 1; parts < 7; ++parts) {
    const Results results{(parts & 1) != 0, (parts & 2) != 0, (parts & 4) != 0};
    ASSERT_TRUE(casts_gradient({{1, 131, 150}, DType::bfloat16, kAligned, results}));
  }
}

TEST_P(Casts, ResolveTinyProductsAndConfineNan) {
  // The products of the second lie around the rule's floor, and many are subnormal.
  for (const int exponent : {-63, -118}) {
    ASSERT_TRUE(casts_gradient({.shape = {1, 131, 150},
                                .dtype = DType::bfloat16,
                                .fold_exponent = exponent,
                                .spoiled = true}));
  }
}

TEST_P(Casts, MakeBothLayoutsFromOneAmax) {
  constexpr DType kFp8 = DType::e5m2;
  constexpr Granularity kTensor = Granularity::tensor;
  constexpr ScaleRule kRule = ScaleRule::for_layers(kFp8);
  for (const Shape shape : kShapes) {
    const Array values = random_.activations(random_.pick(kFloatTypes), shape);
    const Verdict verdict = in_case(join("x ", values.dtype, ' ', shape), [&] {
      const Tensor x(device(), values, kAligned);
      const Tensor amax(device(), reference::amax(values, kTensor));
      const auto rows =
          QuantizedTensor::poisoned(device(), kFp8, shape, kTensor, kAligned, kPacked);
      const auto columns =
          QuantizedTensor::poisoned(device(), kFp8, shape, kTensor, kAlignedColumns, kPacked);
      TileCastJob job = tile_cast(x, {local_form(rows, kRule), local_form(columns, kRule)});
      for (CastForm& form : job.forms) {
        form.source = ScaleSource::amax;
        form.amax = ScaleMap::of(amax.view(), kTensor);
      }
      backend()->cast_tiles(job);
      const QuantizedArray wanted = reference::quantize(values, kFp8, kTensor, kRule);
      return has_bits("row-major", rows, wanted) & has_bits("column-major", columns, wanted);
    });
    ASSERT_TRUE(verdict);
  }
}

TEST_P(Casts, ResetCountersOnTheSide) {
  constexpr ScaleRule kRule = ScaleRule::standard(DType::e4m3);
  for (const Shape shape : {Shape{1, 1, 1}, Shape{2, 130, 200}}) {
    const Tensor x(device(), random_.activations(DType::bfloat16, shape));
    const auto output = [&](Granularity granularity) {
      return QuantizedTensor::poisoned(device(), DType::e4m3, shape, granularity, kAligned,
                                       kPacked);
    };
    const QuantizedTensor rows = output(Granularity::row);
    const QuantizedTensor blocks = output(Granularity::block);
    ASSERT_TRUE(resets_counters(device(), [&](CounterReset reset) {
      const RowCastPlan plan = plan_row_cast(shape, DType::bfloat16, /*in_one_cluster=*/true);
      backend()->cast_rows({x.view(), local_form(rows, kRule), plan, reset});
    })) << join("cast_rows of ", shape);
    ASSERT_TRUE(resets_counters(device(), [&](CounterReset reset) {
      TileCastJob job = tile_cast(x, {local_form(blocks, kRule)});
      job.reset = reset;
      backend()->cast_tiles(job);
    })) << join("cast_tiles of ", shape);
  }
}

OCTAVO_RUN_ON_EACH_DEVICE(Casts);

}  // namespace
}  // namespace octavo::test::casts_test
