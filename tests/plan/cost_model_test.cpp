// These hold for any fair constants, so measuring them again breaks no test.
#include "plan/cost_model.h"

#include <gtest/gtest.h>

#include <cstdint>

namespace octavo::test {
namespace {

struct LinearShape {
  std::int64_t tokens = 0;
  std::int64_t in_features = 0;
  std::int64_t out_features = 0;
};

class CostModel : public testing::TestWithParam<Recipe> {
 protected:
  static Prediction layer(LinearShape shape) {
    return predict(Projections{shape.tokens, shape.in_features, {shape.out_features}}, GetParam());
  }
  static double speedup(LinearShape shape) { return layer(shape).speedup(); }
};

TEST_P(CostModel, LargeLayersGainButLessThanTwice) {
  for (const LinearShape shape : {LinearShape{16384, 4096, 14336}, LinearShape{8192, 8192, 8192},
                                  LinearShape{std::int64_t{1} << 40, 65536, 65536}}) {
    EXPECT_GT(speedup(shape), 1.2) << shape.tokens << " tokens";
    EXPECT_LT(speedup(shape), 2.0) << shape.tokens << " tokens";
  }
}

TEST_P(CostModel, SmallOrThinLayersLose) {
  for (const LinearShape shape :
       {LinearShape{1, 1, 1}, LinearShape{8192, 0, 0}, LinearShape{8192, 256, 256},
        LinearShape{1 << 20, 8192, 16}, LinearShape{16, 8192, 8192}}) {
    EXPECT_GT(speedup(shape), 0.0) << shape.in_features << " to " << shape.out_features;
    EXPECT_LT(speedup(shape), 1.0) << shape.in_features << " to " << shape.out_features;
  }
}

TEST_P(CostModel, AWideLayerGainsMoreWithMoreTokens) {
  // With fewer tokens both precisions only wait for the weight, and the ratio is about flat.
  for (int tokens = 256; tokens < 1 << 20; tokens *= 2) {
    EXPECT_GE(speedup({2 * tokens, 8192, 28672}), speedup({tokens, 8192, 28672})) << tokens;
  }
}

INSTANTIATE_TEST_SUITE_P(EachRecipe, CostModel,
                         testing::Values(Recipe::rowwise, Recipe::tensorwise));

}  // namespace
}  // namespace octavo::test
