#include "plan/step_work.h"

#include <algorithm>

#include "plan/gemm_plan.h"
#include "plan/head_plan.h"
#include "plan/layout.h"
#include "plan/nominal_rates.h"

namespace octavo {
namespace {

/// The costs that differ between bf16 and the recipes, other than the GEMMs.
struct Method {
  Sweeps input;
  Sweeps recast_input;  ///< in its place, if the input is saved and its codes are not
  Sweeps frozen_input;  ///< in its place, if no dW reads it
  Sweeps weight;
  Sweeps gradient;
  Sweeps added_gradient;  ///< dX of each projection after the first
  Sweeps norm;            ///< in addition to `input`
  Sweeps gate;            ///< with the casts of the product and of gate's and up's gradients
  Sweeps activation;      ///< the same, in an MLP that isn't gated
  HostTerms host;
};

constexpr Method kBf16{.input = {},
                       .recast_input = {},
                       .frozen_input = {},
                       .weight = {},
                       .gradient = {},
                       .added_gradient = {6, 1},
                       .norm = kPlainNorm,
                       .gate = kPlainGate,
                       .activation = kPlainActivation,
                       .host = kPlainHost};
// X is cast and later transposed, W is cast twice, and one read of G makes two forms.
constexpr Method kRowwise{.input = {3 + 2, 2},
                          .recast_input = {3 + 3, 2},
                          .frozen_input = {3, 1},
                          .weight = {3 + 3, 2},
                          .gradient = {4, 1},
                          .added_gradient = {2, 0},
                          .norm = {6, 2},
                          .gate = {5 + 11, 2},
                          .activation = {3 + 7, 2},
                          .host = kBlockHost};
// Each tensor is read once more, for its amax. Computed values are stored, and then cast.
constexpr Method kTensorwise{.input = {5 + 2, 4},
                             .recast_input = {5 + 3, 4},
                             .frozen_input = {5, 3},
                             .weight = {5 + 3, 4},
                             .gradient = {6, 3},
                             .added_gradient = {2, 0},
                             .norm = {4 + 6, 3},
                             .gate = {11 + 27, 12},
                             .activation = {9 + 13, 8},
                             .host = {340e-6, 110e-6, 60e-6, 50e-6}};
// One read of X makes two forms. Computed values are stored, and then cast.
constexpr Method kBlockwise{.input = {4 + 2, 2},
                            .recast_input = {3 + 3, 2},
                            .frozen_input = {3, 1},
                            .weight = {3 + 3, 2},
                            .gradient = {4, 1},
                            .added_gradient = {2, 0},
                            .norm = {4 + 6, 3},
                            .gate = {9 + 11, 3},
                            .activation = {7 + 7, 3},
                            .host = kBlockHost};

// The forward pass stores the norm's output and the gate's product in 16 bits, and casts X only for
// dW. So the backward pass has to find the scales of W's rows, and of the product's.
constexpr Method kBackward{.input = kRowwise.input,
                           .recast_input = kRowwise.recast_input,
                           .frozen_input = {},
                           .weight = {2 + 3, 1},
                           .gradient = kRowwise.gradient,
                           .added_gradient = kRowwise.added_gradient,
                           .norm = {4 + 6, 3},
                           .gate = {6 + 5 + 11, 3},
                           .activation = {4 + 3 + 7, 3},
                           .host = kRowwise.host};

Method method_of(Recipe recipe) {
  if (recipe == Recipe::rowwise) return kRowwise;
  if (recipe == Recipe::backward) return kBackward;
  return recipe == Recipe::tensorwise ? kTensorwise : kBlockwise;
}

enum class Gemm : std::uint8_t {
  cublas,          ///< PyTorch's, in bf16
  half_precision,  ///< Octavo's, with 16-bit operands
  fp8,
};

/// What a block of experts does beyond its layers and its gate.
struct RoutingWork {
  Sweeps rows;    ///< as wide as a token
  Sweeps hidden;  ///< of each projection
  double host_seconds = 0;
};

// transformers sorts, gathers, masks each GEMM's rows, weights, unsorts and sums separately.
constexpr RoutingWork kBf16Routing{
    .rows = {30 + 46, 20 + 25}, .hidden = {8 + 12, 2 + 3}, .host_seconds = 900e-6};
// The gather is fused into the casts, and each pass ends with one sum.
constexpr RoutingWork kFusedRouting{.rows = {3 + 3, 5 + 5}, .hidden = {}, .host_seconds = 100e-6};
// PyTorch's gathers, masks and broadcast products take this much longer for a byte than those sums.
// Both have one factor, which the fit would otherwise make far too large for the fused block.
constexpr double kComposedSlowdown = 2.5;
constexpr RoutingWork kComposedRouting{.rows = {(14 + 24) * kComposedSlowdown, 15 + 15},
                                       .hidden = {4 * kComposedSlowdown, 1},
                                       .host_seconds = 700e-6};

/// Where and how a block runs: in a recipe or else in bf16, and with or without weight gradients.
struct Mode {
  DeviceProperties gpu;
  std::optional<Recipe> recipe;
  Weights weights = Weights::trained;

  bool is_trained() const { return weights == Weights::trained; }
  bool in_fp8() const { return recipe.has_value(); }

  Gemm backward_gemm() const { return in_fp8() ? Gemm::fp8 : Gemm::cublas; }
  Gemm forward_gemm() const {
    return recipe == Recipe::backward ? Gemm::half_precision : backward_gemm();
  }

  Method method() const {
    if (!recipe) return kBf16;
    Method method = method_of(*recipe);
    if (is_trained()) return method;
    method.input = method.recast_input = method.frozen_input;
    if (weights == Weights::frozen) method.weight = {};
    // Each form that only a dW reads is one byte.
    method.gradient.bytes -= 1;
    method.gate.bytes -= 3;
    method.activation.bytes -= 2;
    // Only a dW needs the product's scales.
    if (recipe == Recipe::backward) {
      method.gate.bytes -= 5;
      method.activation.bytes -= 3;
    }
    return method;
  }

  /// What a layer saves for dW, for each element of an input that nothing else keeps.
  double saved_input_bytes() const {
    if (!is_trained()) return 0;
    return in_fp8() ? 1 : 2;
  }

  /// What the backward pass of a gate with that many inputs holds, for each hidden element: dH and
  /// the inputs' gradients, or in FP8 dH, their codes, and for a dW the transposed codes and H's.
  double gate_scratch_bytes(int inputs) const {
    if (!in_fp8()) return 2 * inputs;
    return 2 + inputs + (is_trained() ? inputs + 1 : 0);
  }
};

int operand_bytes(Gemm gemm) { return gemm == Gemm::fp8 ? 1 : 2; }

double memory_seconds(const DeviceProperties& gpu, double bytes) {
  return bytes / (kBytesPerSecond * relative_bandwidth(gpu));
}

double product_seconds(const DeviceProperties& gpu, Gemm gemm, double multiply_adds) {
  if (gemm == Gemm::cublas) return 2 * multiply_adds / gpu.bf16_operations_per_second;
  return 2 * multiply_adds * operand_bytes(gemm) / gpu.fp8_operations_per_second;
}

void add_product(DeviceTerms& terms, const DeviceProperties& gpu, Gemm gemm, Shape out,
                 std::int64_t k) {
  const double outputs = elements(out.rows, out.columns);
  if (outputs == 0) return;
  const double arithmetic = product_seconds(gpu, gemm, outputs * static_cast<double>(k));
  const std::int64_t k_bytes = k * operand_bytes(gemm);
  const double bytes = elements(out.rows + out.columns, k_bytes) + 2 * outputs;
  // cuBLAS has enough tile shapes to fill its waves at any size that matters.
  const double clocks = gemm == Gemm::cublas
                            ? 0
                            : predict_gemm_clocks(out, k_bytes, plan_gemm(out, k_bytes, gpu), gpu);
  const double seconds =
      std::max({arithmetic, clocks / gpu.clocks_per_second, memory_seconds(gpu, bytes)});
  terms.arithmetic += arithmetic;
  terms.stalls += seconds - arithmetic;
  terms.launches += kSecondsPerLaunch;
}

/// Adds the casts of a weight, and the GEMMs for Y, dX and dW.
void add_weight(DeviceTerms& terms, const Mode& mode, std::int64_t tokens, std::int64_t in_features,
                std::int64_t out_features) {
  add_sweeps(terms, &DeviceTerms::copies, mode.method().weight,
             elements(out_features, in_features));
  add_product(terms, mode.gpu, mode.forward_gemm(), {1, tokens, out_features}, in_features);
  add_product(terms, mode.gpu, mode.backward_gemm(), {1, tokens, in_features}, out_features);
  if (!mode.is_trained()) return;
  add_product(terms, mode.gpu, mode.backward_gemm(), {1, out_features, in_features}, tokens);
}

/// Grouped rows. The counts are doubles, because tokens times choices may overflow 64 bits.
struct GroupedRows {
  double rows = 0;
  double groups = 0;

  double used_groups() const { return std::min(groups, rows); }
  /// On average a group's last tile is half empty.
  double padded_rows() const {
    return std::max(rows + used_groups() * kGemmTileRows / 2, used_groups() * kGemmTileRows);
  }
};

/// Adds the casts of a stack of weights, and the GEMMs for Y, dX and dW. Tiles are many, so partial
/// waves don't matter.
void add_stack(DeviceTerms& terms, const Mode& mode, GroupedRows grouped, std::int64_t in_features,
               std::int64_t out_features) {
  // A tile's prologue and epilogue cost as much as this length of K. That matters most for dW,
  // whose K is one group's rows.
  const double overhead_length = mode.in_fp8() ? 256 : 320;
  const double weight = elements(out_features, in_features);
  const auto add_grouped_product = [&](Gemm gemm, double operands, double outputs,
                                       double padded_outputs) {
    const double arithmetic = product_seconds(mode.gpu, gemm, grouped.padded_rows() * weight);
    const double overhead =
        product_seconds(mode.gpu, mode.backward_gemm(), padded_outputs * overhead_length);
    const double memory = memory_seconds(mode.gpu, operand_bytes(gemm) * operands + 2 * outputs);
    terms.arithmetic += arithmetic;
    terms.stalls += std::max(overhead, memory - arithmetic);
    terms.launches += kSecondsPerLaunch;
  };

  const double stack = grouped.groups * weight;
  const auto widths = static_cast<double>(in_features + out_features);
  add_sweeps(terms, &DeviceTerms::copies, mode.method().weight, stack);
  const auto add_product_of_rows = [&](Gemm gemm, double width) {
    add_grouped_product(gemm, grouped.rows * (widths - width) + grouped.used_groups() * weight,
                        grouped.rows * width, grouped.padded_rows() * width);
  };
  add_product_of_rows(mode.forward_gemm(), static_cast<double>(out_features));
  add_product_of_rows(mode.backward_gemm(), static_cast<double>(in_features));
  if (!mode.is_trained()) return;
  add_grouped_product(mode.backward_gemm(), grouped.rows * widths, stack, stack);
}

void add_grouped_layer(StepWork& work, const Mode& mode, GroupedRows grouped,
                       std::int64_t in_features, std::int64_t out_features) {
  const Method method = mode.method();
  const double inputs = grouped.rows * static_cast<double>(in_features);
  add_sweeps(work.device, &DeviceTerms::copies, method.input, inputs);
  add_stack(work.device, mode, grouped, in_features, out_features);
  add_sweeps(work.device, &DeviceTerms::copies, method.gradient,
             grouped.rows * static_cast<double>(out_features));
  work.host.layer += method.host.layer;
  work.saved_bytes += inputs * mode.saved_input_bytes();
}

/// Gate and up are one layer, unless a scale would span both.
int first_layers_of(const ExpertsShape& shape) {
  return shape.hidden_features % kTileLength == 0 ? 1 : 2;
}

/// The workspace of the backward pass. Until the dW of a joined gate and up, that dW's memory
/// holds what fits.
double fused_experts_scratch_bytes(const ExpertsShape& shape, GroupedRows grouped,
                                   const Mode& mode) {
  const double inputs = grouped.padded_rows() * static_cast<double>(shape.features);
  const double hidden = grouped.padded_rows() * static_cast<double>(shape.hidden_features);
  const double stack = grouped.groups * elements(shape.features, shape.hidden_features);
  const double for_dw = mode.is_trained() ? 1 : 0;
  const double joined_stacks = 2.0 / first_layers_of(shape);
  // G's forms, dH and down's codes; later each choice's dX and the first layer's codes.
  const double for_dx = 2 * hidden + std::max((1 + for_dw) * inputs + 2 * hidden + stack,
                                              2 * inputs + joined_stacks * stack);
  const double borrowed = first_layers_of(shape) == 1 ? for_dw * 2 * 2 * stack : 0;
  return for_dw * 2 * hidden + std::max(for_dx - borrowed, for_dw * inputs);
}

/// Fused experts do the steps of a gated MLP, on one row for each choice.
StepWork fused_experts_work(const ExpertsShape& shape, GroupedRows grouped, const Mode& mode) {
  const Method method = mode.method();
  const double inputs = grouped.rows * static_cast<double>(shape.features);
  const double hidden = grouped.rows * static_cast<double>(shape.hidden_features);
  // For dW, the tokens themselves are saved, and cast again.
  const double kept = mode.is_trained() ? elements(shape.tokens, shape.features) : 0;
  StepWork work{.device = {},
                .host = method.host,
                .saved_bytes = 2 * (kept + 2 * hidden),
                .scratch_bytes = fused_experts_scratch_bytes(shape, grouped, mode)};
  const int layers = first_layers_of(shape);
  work.host.projections *= layers;
  work.host.norm = 0;
  add_sweeps(work.device, &DeviceTerms::copies, method.recast_input, inputs);
  add_sweeps(work.device, &DeviceTerms::copies, method.gradient, inputs);
  for (int layer = 0; layer < layers; ++layer) {
    add_stack(work.device, mode, grouped, shape.features, 2 * shape.hidden_features / layers);
    if (layer > 0) add_sweeps(work.device, &DeviceTerms::copies, method.added_gradient, inputs);
  }
  add_sweeps(work.device, &DeviceTerms::gate, method.gate, hidden);
  add_stack(work.device, mode, grouped, shape.hidden_features, shape.features);
  return work;
}

int projections_of(const ExpertsShape& shape) { return shape.form == ExpertsForm::ungated ? 1 : 2; }

/// In composed experts, gate and up are one layer, and PyTorch computes the activation.
StepWork composed_experts_work(const ExpertsShape& shape, GroupedRows grouped, const Mode& mode) {
  const bool gated = shape.form != ExpertsForm::ungated;
  const double hidden = grouped.rows * static_cast<double>(shape.hidden_features);
  StepWork work;
  add_grouped_layer(work, mode, grouped, shape.features,
                    projections_of(shape) * shape.hidden_features);
  add_sweeps(work.device, &DeviceTerms::gate, gated ? kBf16.gate : kBf16.activation, hidden);
  add_grouped_layer(work, mode, grouped, shape.hidden_features, shape.features);
  work.host.gate = kBf16.host.gate;
  // Saved: the activation's input, the gate's two factors, down's output for the routing weights.
  work.saved_bytes +=
      2 * (hidden * (gated ? 3 : 1) + grouped.rows * static_cast<double>(shape.features));
  return work;
}

double saved_bytes_per_input(const Projections& shape, const Mode& mode) {
  // PyTorch's norm saves its input in float32, and for the weights its result before and after its
  // own.
  if (shape.normalized && !mode.in_fp8()) return mode.is_trained() ? 4 + 2 + 2 : 4;
  if (shape.input_is_kept) return 0;
  return shape.normalized ? 2 : mode.saved_input_bytes();
}

/// The work of projections, except the casts of their incoming gradients.
StepWork projecting_work(const Projections& shape, const Mode& mode) {
  const Method method = mode.method();
  const double inputs = elements(shape.tokens, shape.in_features);
  const bool recasts = shape.normalized || shape.input_is_kept;
  StepWork work;
  work.saved_bytes = inputs * saved_bytes_per_input(shape, mode);
  work.host.layer = method.host.layer;
  add_sweeps(work.device, &DeviceTerms::copies, recasts ? method.recast_input : method.input,
             inputs);
  for (const std::int64_t out_features : shape.out_features) {
    add_weight(work.device, mode, shape.tokens, shape.in_features, out_features);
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

StepWork plain_head_work(const HeadShape& shape, const DeviceProperties& gpu) {
  // A cast to float32, log_softmax, and going back a fill, log_softmax's gradient and a cast.
  constexpr Sweeps kLoss{6 + 8 + 4 + 12 + 6, 8};
  // A division, tanh and a product.
  constexpr Sweeps kSoftcap{12 + 14, 3 + 3};
  const double logits = elements(shape.tokens, shape.vocabulary);
  StepWork work = projecting_work({shape.tokens, shape.features, {shape.vocabulary}},
                                  {gpu, std::nullopt, shape.weights});
  add_sweeps(work.device, &DeviceTerms::norm, kLoss, logits);
  if (shape.is_softcapped) add_sweeps(work.device, &DeviceTerms::gate, kSoftcap, logits);
  work.host.layer *= 2;
  // The log-probabilities are saved in float32, and meet their gradient and that of the logits.
  work.saved_bytes += logits * (shape.is_softcapped ? 4 + 2 : 4);
  work.scratch_bytes = logits * (4 + 4);
  return work;
}

StepWork fused_head_work(const HeadShape& shape, const DeviceProperties& gpu) {
  const auto [tokens, features, vocabulary, weights, is_softcapped] = shape;
  const bool is_trained = weights == Weights::trained;
  const HeadPlan plan = plan_head(tokens, features, std::max<std::int64_t>(vocabulary, 1));
  const auto chunks = static_cast<double>(ceil_div(tokens, plan.chunk_tokens));
  const auto spans = static_cast<double>(ceil_div(tokens, plan.span_tokens));
  const double inputs = elements(tokens, features);
  const double weight = elements(vocabulary, features);
  // The logits are read for the loss, and then cast to the forms that dX and dW read.
  const double forms = is_trained ? 2 : 1;
  StepWork work;
  add_product(work.device, gpu, Gemm::half_precision, {1, tokens, vocabulary}, features);
  add_sweeps(work.device, &DeviceTerms::gate, {2 + 2 + forms, 0}, elements(tokens, vocabulary));
  add_sweeps(work.device, &DeviceTerms::copies, kBackward.weight, weight);
  add_product(work.device, gpu, Gemm::fp8, {1, tokens, features}, vocabulary);
  work.device.launches += 4 * chunks * kSecondsPerLaunch;
  work.host.layer = 2 * kBlockHost.layer;
  // The forward pass leaves dX and dW, and the backward pass scales them into new tensors.
  add_sweeps(work.device, &DeviceTerms::copies, {2 + 2, 1}, inputs);
  work.saved_bytes = 2 * inputs;
  work.scratch_bytes = weight + elements(plan.chunk_tokens, vocabulary) * (2 + 1);
  if (!is_trained) return work;

  const double sum_bytes = spans > 1 ? 4 : 2;
  add_sweeps(work.device, &DeviceTerms::copies, {3, 2}, inputs);
  add_product(work.device, gpu, Gemm::fp8, {1, vocabulary, features}, tokens);
  add_sweeps(work.device, &DeviceTerms::copies, {sum_bytes + 2, 1}, weight);
  work.saved_bytes += sum_bytes * weight;
  // With one span, the weight's codes lie in dW's memory.
  work.scratch_bytes += elements(plan.span_tokens, vocabulary) - (spans > 1 ? 0 : weight);
  work.scratch_bytes = std::max(work.scratch_bytes, 2 * (inputs + weight));
  return work;
}

}  // namespace

StepWork step_work(const Projections& shape, std::optional<Recipe> recipe,
                   const DeviceProperties& gpu) {
  const Mode mode{gpu, recipe, shape.weights};
  StepWork work = projecting_work(shape, mode);
  for (const std::int64_t out_features : shape.out_features) {
    add_sweeps(work.device, &DeviceTerms::copies, mode.method().gradient,
               elements(shape.tokens, out_features));
  }
  return at_bandwidth_of(gpu, work);
}

StepWork step_work(const GatedMlpShape& shape, std::optional<Recipe> recipe,
                   const DeviceProperties& gpu) {
  const auto [tokens, features, hidden_features, normalized, is_gated, weights] = shape;
  const Mode mode{gpu, recipe, weights};
  const Method method = mode.method();
  const std::vector<std::int64_t> widths(is_gated ? 2 : 1, hidden_features);
  StepWork work = projecting_work({tokens, features, widths, normalized}, mode);
  const double hidden = elements(tokens, hidden_features);
  add_sweeps(work.device, &DeviceTerms::gate, is_gated ? method.gate : method.activation, hidden);
  add_weight(work.device, mode, tokens, hidden_features, features);
  add_sweeps(work.device, &DeviceTerms::copies, method.gradient, elements(tokens, features));
  work.host.projections += method.host.projections;
  work.host.gate = method.host.gate;
  // The outputs of gate and up are saved. PyTorch also saves a gate's activation, and down's input.
  work.saved_bytes += hidden * 2 * static_cast<double>(widths.size());
  if (!recipe) work.saved_bytes += hidden * ((is_gated ? 2 : 0) + mode.saved_input_bytes());
  work.scratch_bytes = hidden * mode.gate_scratch_bytes(static_cast<int>(widths.size()));
  return at_bandwidth_of(gpu, work);
}

StepWork step_work(const GroupedLayerShape& shape, std::optional<Recipe> recipe,
                   const DeviceProperties& gpu) {
  StepWork work;
  const GroupedRows grouped{static_cast<double>(shape.rows), static_cast<double>(shape.groups)};
  add_grouped_layer(work, {gpu, recipe, shape.weights}, grouped, shape.in_features,
                    shape.out_features);
  return at_bandwidth_of(gpu, work);
}

StepWork step_work(const ExpertsShape& shape, std::optional<Recipe> recipe,
                   const DeviceProperties& gpu) {
  const GroupedRows grouped{elements(shape.tokens, shape.experts_per_token),
                            static_cast<double>(shape.experts)};
  const bool fused = recipe && shape.form == ExpertsForm::fused;
  const Mode mode{gpu, recipe, shape.weights};
  StepWork work = fused ? fused_experts_work(shape, grouped, mode)
                        : composed_experts_work(shape, grouped, mode);
  const RoutingWork& in_fp8 = fused ? kFusedRouting : kComposedRouting;
  const RoutingWork& routing = recipe ? in_fp8 : kBf16Routing;
  add_sweeps(work.device, &DeviceTerms::routing, routing.rows,
             grouped.rows * static_cast<double>(shape.features));
  add_sweeps(work.device, &DeviceTerms::routing, routing.hidden,
             grouped.rows * elements(projections_of(shape), shape.hidden_features));
  work.host.routing = routing.host_seconds;
  if (fused) return at_bandwidth_of(gpu, work);
  // The gradient of the experts' outputs and that of their inputs, beside the gate's.
  work.scratch_bytes = grouped.rows * (4 * static_cast<double>(shape.features) +
                                       mode.gate_scratch_bytes(projections_of(shape)) *
                                           static_cast<double>(shape.hidden_features));
  return at_bandwidth_of(gpu, work);
}

StepWork step_work(const HeadShape& shape, bool is_fused, const DeviceProperties& gpu) {
  return at_bandwidth_of(gpu, is_fused ? fused_head_work(shape, gpu) : plain_head_work(shape, gpu));
}

}  // namespace octavo
