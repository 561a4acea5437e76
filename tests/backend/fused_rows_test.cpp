// The jobs that work along rows: casts of a norm, a gated product or gathered rows, and the norm's
// gradient.
//
// A cast runs twice. The values that it stores are held to float64, and its form must then be
// exactly what those values give. So a failure tells whether the formula or the cast is at fault.
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "harness/cast_forms.h"
#include "harness/device_test.h"
#include "harness/fused_reference.h"
#include "harness/integers.h"
#include "harness/sparse_reference.h"
#include "plan/row_cast_plan.h"

namespace octavo::test {
namespace {

// Rows that share a warp, fill one, and take a few. The last block is always partly empty.
constexpr Shape kSmallShapes[] = {{1, 1, 8},   {1, 131, 8},  {1, 67, 40}, {1, 19, 136},
                                  {1, 7, 512}, {1, 5, 1032}, {1, 3, 2056}};
constexpr Shape kWideShapes[] = {
    {1, 11, 4096}, {1, 3, 5000}, {1, 2, 14336}, {1, 2, 16376}, {1, 3, kMostNormColumns}};
// Clusters of each size, in one dtype or another.
constexpr Shape kClusterShapes[] = {{1, 3, 16392}, {1, 3, 32776},  {1, 2, 65544},
                                    {1, 1, 90000}, {1, 1, 100000}, {1, 2, kMostGatedColumns}};
constexpr Shape kTallShape{1, 2500, 72};

std::string describe(const Array& x, bool spoiled, const RowCastPlan& plan) {
  return join(x.dtype, ' ', x.shape, spoiled ? ", with NaN" : "", "; ", plan);
}

class FusedRows : public OnEachDevice {
 protected:
  Verdict casts_norm(Shape shape, DType dtype, bool spoiled = false) {
    const reference::Norm norm = draw_norm(shape, dtype, spoiled);
    const RowCastPlan plan = plan_fused_rows(shape.columns, dtype);
    return in_case("cast_normalized of " + describe(norm.x, spoiled, plan), [&] {
      const Tensor x(device(), norm.x, kAligned);
      const Tensor weight(device(), norm.weight);
      const auto run = [&](const CastForm& form, const View& values, CounterReset reset) {
        const Tensor inverse_rms(device(), DType::float32, {1, 1, shape.rows});
        const RmsNorm source{x.view(), weight.view(), norm.weight_offset, norm.epsilon,
                             floats_of(inverse_rms)};
        backend()->cast_normalized({source, form, values, plan, reset});
        return is_within("inverse_rms", inverse_rms, reference::inverse_rms(norm));
      };
      return stores_and_casts(run, dtype, reference::normalized(norm));
    });
  }

  Verdict casts_product(Shape shape, DType dtype, Activation activation, bool spoiled = false,
                        bool weighted = false) {
    Array gates = random_.gates(dtype, shape);
    Array ups = random_.activations(dtype, shape);
    if (spoiled) {
      random_.spoil(gates);
      random_.spoil(ups);
    }
    const RowCastPlan plan = plan_fused_rows(shape.columns, dtype);
    const Array weights = random_.row_weights(shape.rows);
    const std::string description = join("cast_gated, ", activation, weighted ? ", weighted" : "",
                                         ", of ", describe(gates, spoiled, plan));
    return in_case(description, [&] {
      const Tensor gate(device(), gates, kAligned);
      const Tensor up(device(), ups, kPacked);
      const Tensor row_weights(device(), weights);
      const GatedProduct source{gate.view(), up.view(), activation,
                                weighted ? floats_of(row_weights) : nullptr};
      const auto run = [&](const CastForm& form, const View& values, CounterReset reset) {
        backend()->cast_gated({source, form, values, plan, reset});
        return testing::AssertionSuccess();
      };
      const Array factors = weighted ? folded(ups, weights, Granularity::row) : ups;
      return stores_and_casts(run, dtype, reference::activated_times(activation, gates, factors));
    });
  }

  Verdict casts_squared_relu(Shape shape, DType dtype, bool has_counts, bool spoiled = false) {
    Array gates = random_.gates(dtype, shape);
    gates[{0, 0, 1}] = 1;  // a subnormal counts, though its square is zero
    if (spoiled) random_.spoil(gates);
    const RowCastPlan plan = plan_fused_rows(shape.columns, dtype);
    return in_case("cast_gated, relu2, of " + describe(gates, spoiled, plan), [&] {
      const Tensor gate(device(), gates, kAligned);
      const Array before = random_.integers(DType::float32, {1, shape.rows, 2}, 9);
      const auto run = [&](const CastForm& form, const View& values, CounterReset reset) {
        const Tensor counts(device(), before, guarded(kPacked));
        const GatedProduct source{gate.view(),
                                  {},
                                  Activation::relu2,
                                  nullptr,
                                  {has_counts ? floats_of(counts) : nullptr}};
        backend()->cast_gated({source, form, values, plan, reset});
        return has_bits("the counts", counts,
                        has_counts ? reference::pruning_counts(gates, before) : before);
      };
      return stores_and_casts(run, dtype, reference::squared_relu(gates));
    });
  }

  Verdict casts_weighted_product(Shape shape, DType dtype) {
    return casts_product(shape, dtype, random_.pick(kActivations), /*spoiled=*/false,
                         /*weighted=*/true);
  }

  Verdict casts_gathered(Shape shape, DType dtype, int tokens, bool spoiled = false) {
    Array rows = random_.activations(dtype, {1, tokens, shape.columns});
    if (spoiled) random_.spoil(rows);
    std::vector<std::int64_t> sources(shape.rows);
    for (std::int64_t& source : sources) source = random_.between(0, tokens - 1);
    const RowCastPlan plan = plan_fused_rows(shape.columns, dtype);
    return in_case(
        join("cast_gathered of ", shape.rows, " rows from ", describe(rows, spoiled, plan)), [&] {
          const Tensor x(device(), rows, kAligned);
          const IndexVector source_rows(device(), sources);
          const auto run = [&](const CastForm& form, const View& values, CounterReset reset) {
            backend()->cast_gathered(
                {{x.view(), source_rows.data(), shape.rows}, form, values, plan, reset});
            return testing::AssertionSuccess();
          };
          Estimate exact(shape);
          exact.values = reference::values(reference::gathered(rows, sources));
          return stores_and_casts(run, dtype, exact);
        });
  }

  struct GradientCase {
    Shape shape;
    DType dtype;
    std::int64_t shares;
    bool for_x = true;
    bool for_weight = true;
    bool spoiled = false;
  };

  Verdict differentiates_norm(const GradientCase& c) {
    const reference::Norm norm = draw_norm(c.shape, c.dtype, c.spoiled);
    Array gradients = random_.activations(c.dtype, c.shape);
    if (c.spoiled) random_.spoil(gradients);
    const RowCastPlan plan = plan_norm_gradient(c.shape.columns);
    const std::string description =
        join("find_norm_gradient of ", describe(norm.x, c.spoiled, plan), "; ", c.shares,
             " shares; for", c.for_x ? " x" : "", c.for_weight ? " the weight" : "");
    return in_case(description, [&] {
      const Reals inverse = reference::inverse_rms(norm).values;
      const auto rounded = [&](Index index) { return static_cast<float>(inverse[index]); };
      const Tensor inverse_rms(device(), Array::generate(DType::float32, inverse.shape, rounded));
      const Tensor x(device(), norm.x, kAligned);
      const Tensor weight(device(), norm.weight);
      const Tensor gradient(device(), gradients, kPacked);
      const Tensor x_gradient(device(), c.dtype, c.shape, kAligned);
      const Tensor shares(device(), DType::float32, {1, c.shares, c.shape.columns});
      backend()->find_norm_gradient(
          {{x.view(), weight.view(), norm.weight_offset, norm.epsilon, floats_of(inverse_rms)},
           gradient.view(),
           c.for_x ? x_gradient.view() : View{},
           c.for_weight ? shares.view() : View{},
           c.shares,
           plan});
      Verdict verdict = testing::AssertionSuccess();
      if (c.for_x) {
        verdict =
            is_within("x's gradient", x_gradient, reference::norm_input_gradient(norm, gradients));
      }
      if (!c.for_weight) return verdict;
      return verdict & is_within("the weight's shares", shares,
                                 reference::norm_weight_shares(norm, gradients, c.shares));
    });
  }

  void check_all_jobs(Shape shape, bool spoiled = false) {
    for (const DType dtype : kFloatTypes) {
      EXPECT_TRUE(casts_norm(shape, dtype, spoiled));
      for (const Activation activation : kActivations) {
        EXPECT_TRUE(casts_product(shape, dtype, activation, spoiled));
      }
      for (const std::int64_t shares : {std::int64_t{1}, (shape.rows + 2) / 3, shape.rows}) {
        EXPECT_TRUE(differentiates_norm({shape, dtype, shares, true, true, spoiled}));
      }
    }
  }

 private:
  reference::Norm draw_norm(Shape shape, DType dtype, bool spoiled) {
    Array x = random_.activations(dtype, shape);
    if (spoiled) random_.spoil(x);
    return {x, random_.uniform(dtype, {1, 1, shape.columns}, -2, 2),
            static_cast<float>(random_.between(0, 1)), 1e-5F};
  }

  using RunJob = std::function<Verdict(const CastForm&, const View&, CounterReset)>;

  Verdict stores_and_casts(const RunJob& run, DType dtype, const Estimate& wanted) {
    const Shape shape = wanted.values.shape;
    const Tensor values(device(), dtype, shape, kAligned);
    Verdict verdict = run({}, values.view(), {});
    verdict = verdict & is_within("the stored values", values, wanted);

    ScaleRule rule = ScaleRule::standard(DType::e4m3);
    rule.power_of_two = random_.between(0, 1) == 1;
    const auto out = QuantizedTensor::poisoned(device(), DType::e4m3, shape, Granularity::row,
                                               kAligned, random_.pick(kScaleLayouts));
    const Verdict counters = resets_counters(device(), [&](CounterReset reset) {
      verdict = verdict & run(local_form(out, rule), {}, reset);
    });
    return verdict & counters &
           has_bits("the form", out,
                    reference::quantize(values.read(), DType::e4m3, Granularity::row, rule));
  }
};

TEST_P(FusedRows, SmallRows) {
  for (const Shape shape : kSmallShapes) {
    check_all_jobs(shape);
    if (HasFailure()) return;
  }
}

TEST_P(FusedRows, WideRows) {
  for (const Shape shape : kWideShapes) {
    check_all_jobs(shape);
    if (HasFailure()) return;
  }
}

TEST_P(FusedRows, ManyRows) { check_all_jobs(kTallShape); }

TEST_P(FusedRows, SmallCluster) {
  EXPECT_TRUE(casts_product({1, 2, 32776}, DType::bfloat16, Activation::silu));
}

TEST_P(FusedRows, RowsThatTakeACluster) {
  for (const Shape shape : kClusterShapes) {
    for (const DType dtype : kFloatTypes) {
      ASSERT_TRUE(casts_product(shape, dtype, random_.pick(kActivations)));
    }
  }
}

TEST_P(FusedRows, ConfineNanAndInfinityToTheirRows) {
  check_all_jobs({1, 67, 40}, /*spoiled=*/true);
  check_all_jobs({1, 13, 2056}, /*spoiled=*/true);
  EXPECT_TRUE(casts_product({1, 9, 32776}, DType::bfloat16, Activation::silu, /*spoiled=*/true));
}

TEST_P(FusedRows, SmallSquaredRelus) {
  for (const Shape shape : kSmallShapes) {
    for (const DType dtype : kFloatTypes)
      ASSERT_TRUE(casts_squared_relu(shape, dtype, /*has_counts=*/true));
  }
  EXPECT_TRUE(casts_squared_relu({1, 19, 136}, DType::bfloat16, /*has_counts=*/false));
}

TEST_P(FusedRows, WideSquaredRelusWithNan) {
  for (const Shape shape : {Shape{1, 7, 4104}, Shape{1, 4, 40000}}) {
    for (const DType dtype : kFloatTypes) {
      ASSERT_TRUE(casts_squared_relu(shape, dtype, /*has_counts=*/true, /*spoiled=*/true));
    }
  }
}

TEST_P(FusedRows, SmallWeightedProducts) {
  for (const Shape shape : kSmallShapes) {
    for (const DType dtype : kFloatTypes) ASSERT_TRUE(casts_weighted_product(shape, dtype));
  }
}

TEST_P(FusedRows, SmallGatheredRows) {
  for (const Shape shape : kSmallShapes) {
    for (const DType dtype : kFloatTypes) {
      // x is shorter than the result in some cases, and longer in others.
      ASSERT_TRUE(casts_gathered(shape, dtype, random_.between(1, 24)));
    }
  }
  EXPECT_TRUE(casts_gathered({1, 67, 40}, DType::bfloat16, 9, /*spoiled=*/true));
}

TEST_P(FusedRows, LargeWeightedProductsAndGatheredRows) {
  for (const Shape shape : {Shape{1, 5, 7168}, Shape{1, 3, 32776}, kTallShape}) {
    for (const DType dtype : {DType::bfloat16, DType::float32}) {
      ASSERT_TRUE(casts_weighted_product(shape, dtype));
      ASSERT_TRUE(casts_gathered(shape, dtype, 4));
    }
  }
}

TEST_P(FusedRows, SmallNormGradientsAlone) {
  for (const Shape shape : {Shape{1, 19, 136}, Shape{1, 7, 2056}}) {
    EXPECT_TRUE(differentiates_norm({shape, DType::bfloat16, 3, true, false}));
    EXPECT_TRUE(differentiates_norm({shape, DType::bfloat16, 3, false, true}));
  }
}

OCTAVO_RUN_ON_EACH_DEVICE(FusedRows);

}  // namespace
}  // namespace octavo::test
