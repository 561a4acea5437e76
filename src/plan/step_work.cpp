#include "plan/step_work.h"

#include <algorithm>

#include "plan/gemm_plan.h"

namespace octavo {
namespace {

// Under sustained load, when power holds the clock down. Memory is an H100's.
constexpr int kMultiprocessors = 132;
constexpr double kClocksPerSecond = 1.3e9;
constexpr double kFp8OperationsPerSecond = kMultiprocessors * 2 * 4096 * kClocksPerSecond;
constexpr double kBf16OperationsPerSecond = 700e12;
constexpr double kBytesPerSecond = 2.7e12;
constexpr double kSecondsPerLaunch = 2e-6;

/// The kernels that both passes run over one tensor.
struct Sweeps {
  double bytes = 0;  ///< read and written, for each element
  int launches = 0;
};

/// All that sets bf16 and the recipes apart, but for the products.
struct Method {
  Sweeps input;
  Sweeps weight;
  Sweeps gradient;
  Sweeps added_gradient;  ///< dX of each projection after the first
  Sweeps norm;            ///< beyond `input`
  Sweeps gate;            ///< with the casts of the product and of gate's and up's gradients
  HostTerms host;
};

// transformers' RMSNorm goes through float32, in a kernel for each step of its formula.
constexpr Method kBf16{.input = {},
                       .weight = {},
                       .gradient = {},
                       .added_gradient = {6, 1},
                       .norm = {36 + 92, 8 + 16},
                       .gate = {10 + 18, 2 + 3},
                       .host = {200e-6, 130e-6, 250e-6, 60e-6}};
// X is cast and later transposed, W is cast twice, and one read of G makes two forms.
constexpr Method kRowwise{.input = {3 + 2, 2},
                          .weight = {3 + 3, 2},
                          .gradient = {4, 1},
                          .added_gradient = {2, 0},
                          .norm = {6, 2},
                          .gate = {5 + 11, 2},
                          .host = {300e-6, 80e-6, 60e-6, 40e-6}};
// Each tensor is read once more, for its amax. Computed values are stored, and then cast.
constexpr Method kTensorwise{.input = {5 + 2, 4},
                             .weight = {5 + 3, 4},
                             .gradient = {6, 3},
                             .added_gradient = {2, 0},
                             .norm = {4 + 6, 3},
                             .gate = {11 + 27, 12},
                             .host = {340e-6, 110e-6, 60e-6, 50e-6}};
// One read of X makes two forms. Computed values are stored, and then cast.
constexpr Method kBlockwise{.input = {4 + 2, 2},
                            .weight = {3 + 3, 2},
                            .gradient = {4, 1},
                            .added_gradient = {2, 0},
                            .norm = {4 + 6, 3},
                            .gate = {9 + 11, 3},
                            .host = {300e-6, 80e-6, 60e-6, 40e-6}};

const Method& method_of(std::optional<Recipe> recipe) {
  if (!recipe) return kBf16;
  if (*recipe == Recipe::rowwise) return kRowwise;
  return *recipe == Recipe::tensorwise ? kTensorwise : kBlockwise;
}

double elements(std::int64_t rows, std::int64_t columns) {
  return static_cast<double>(rows) * static_cast<double>(columns);
}

void add_sweeps(DeviceTerms& terms, double DeviceTerms::* term, Sweeps sweeps, double count) {
  terms.*term += sweeps.bytes * count / kBytesPerSecond;
  terms.launches += sweeps.launches * kSecondsPerLaunch;
}

void add_product(DeviceTerms& terms, bool in_fp8, Shape out, std::int64_t k) {
  const double outputs = elements(out.rows, out.columns);
  if (outputs == 0) return;
  const double arithmetic = 2 * outputs * static_cast<double>(k) /
                            (in_fp8 ? kFp8OperationsPerSecond : kBf16OperationsPerSecond);
  const double bytes = (in_fp8 ? 1 : 2) * elements(out.rows + out.columns, k) + 2 * outputs;
  // cuBLAS has tiles enough to fill its waves at any size that matters.
  const double clocks =
      in_fp8 ? predict_gemm_clocks(out, k, plan_gemm(out, k, kMultiprocessors)) : 0;
  const double seconds = std::max({arithmetic, clocks / kClocksPerSecond, bytes / kBytesPerSecond});
  terms.arithmetic += arithmetic;
  terms.stalls += seconds - arithmetic;
  terms.launches += kSecondsPerLaunch;
}

/// The casts of a weight, and Y, dX and dW.
void add_weight(DeviceTerms& terms, std::optional<Recipe> recipe, std::int64_t tokens,
                std::int64_t in_features, std::int64_t out_features) {
  add_sweeps(terms, &DeviceTerms::copies, method_of(recipe).weight,
             elements(out_features, in_features));
  add_product(terms, recipe.has_value(), {1, tokens, out_features}, in_features);
  add_product(terms, recipe.has_value(), {1, tokens, in_features}, out_features);
  add_product(terms, recipe.has_value(), {1, out_features, in_features}, tokens);
}

double saved_bytes_per_input(const Projections& shape, bool in_fp8) {
  const double itself = shape.input_is_kept ? 0 : 2;
  if (in_fp8) return 1 + (shape.normalized ? itself : 0);
  // The norm saves its input in float32, and its result before and after the weight.
  return shape.normalized ? 4 + 2 + 2 : itself;
}

/// All but the casts of the incoming gradients.
StepWork projecting_work(const Projections& shape, std::optional<Recipe> recipe) {
  const Method& method = method_of(recipe);
  const double inputs = elements(shape.tokens, shape.in_features);
  StepWork work;
  work.saved_bytes = inputs * saved_bytes_per_input(shape, recipe.has_value());
  work.host.layer = method.host.layer;
  add_sweeps(work.device, &DeviceTerms::copies, method.input, inputs);
  for (const std::int64_t out_features : shape.out_features) {
    add_weight(work.device, recipe, shape.tokens, shape.in_features, out_features);
  }
  for (std::size_t further = 1; further < shape.out_features.size(); ++further) {
    add_sweeps(work.device, &DeviceTerms::copies, method.added_gradient, inputs);
    work.host.projections += method.host.projections;
  }
  if (shape.normalized) {
    add_sweeps(work.device, &DeviceTerms::norm, method.norm, inputs);
    work.host.norm = method.host.norm;
  }
  return work;
}

}  // namespace

StepWork step_work(const Projections& shape, std::optional<Recipe> recipe) {
  StepWork work = projecting_work(shape, recipe);
  for (const std::int64_t out_features : shape.out_features) {
    add_sweeps(work.device, &DeviceTerms::copies, method_of(recipe).gradient,
               elements(shape.tokens, out_features));
  }
  return work;
}

StepWork step_work(const GatedMlpShape& shape, std::optional<Recipe> recipe) {
  const auto [tokens, features, hidden_features, normalized] = shape;
  const Method& method = method_of(recipe);
  StepWork work =
      projecting_work({tokens, features, {hidden_features, hidden_features}, normalized}, recipe);
  const double hidden = elements(tokens, hidden_features);
  add_sweeps(work.device, &DeviceTerms::gate, method.gate, hidden);
  add_weight(work.device, recipe, tokens, hidden_features, features);
  add_sweeps(work.device, &DeviceTerms::copies, method.gradient, elements(tokens, features));
  work.host.projections += method.host.projections;
  work.host.gate = method.host.gate;
  // Gate and up. PyTorch also saves the activation and the product.
  work.saved_bytes += hidden * 2 * (recipe ? 2 : 4);
  return work;
}

}  // namespace octavo
