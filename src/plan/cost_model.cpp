#include "plan/cost_model.h"

#include <algorithm>
#include <optional>

#include "plan/calibration.h"

namespace octavo {
namespace {

// A smaller predicted gain is within the model's error, and could be a loss.
constexpr double kMinSpeedup = 1.05;
// Experts also gain by their routing, which covers most of that error.
constexpr double kMinSpeedupBesideRouting = 1.035;

double seconds(const DeviceTerms& work, const DeviceTerms& factors) {
  return work.arithmetic * factors.arithmetic + work.stalls * factors.stalls +
         work.copies * factors.copies + work.norm * factors.norm + work.gate * factors.gate +
         work.launches * factors.launches + work.routing * factors.routing;
}

double seconds(const HostTerms& work, const HostTerms& factors) {
  return work.layer * factors.layer + work.projections * factors.projections +
         work.norm * factors.norm + work.gate * factors.gate + work.routing * factors.routing;
}

const Factors& factors_of(Recipe recipe) {
  if (recipe == Recipe::rowwise) return calibration::kRowwise;
  return recipe == Recipe::tensorwise ? calibration::kTensorwise : calibration::kBlockwise;
}

const Factors& expert_factors_of(Recipe recipe) {
  return recipe == Recipe::rowwise ? calibration::kRowwiseExperts : calibration::kBlockwiseExperts;
}

/// The time of bf16 under a compiler, which fuses the norm, and the gate, into one kernel for each
/// pass. What FP8 gains only by that fusion would be a loss in a compiled model or a CUDA graph.
/// Cheaper routing and its fewer launches don't count either, because transformers' routing changes
/// from one release to the next.
double seconds_if_compiled(DeviceTerms bf16, const DeviceTerms& factors, const DeviceTerms& fp8,
                           const DeviceTerms& fp8_factors, bool has_gate_to_fuse) {
  constexpr double kNormBytesLeft = 10.0 / 128;
  constexpr double kGateBytesLeft = 16.0 / 28;
  bf16.norm *= kNormBytesLeft;
  if (has_gate_to_fuse) bf16.gate *= kGateBytesLeft;
  if (bf16.routing > 0) {
    bf16.launches = fp8.launches * fp8_factors.launches / factors.launches;
    bf16.routing = fp8.routing;
    // The experts' gate and up are halves of one matrix, which only eager kernels read slowly.
    bf16.gate /= std::max(factors.gate, 1.0);
  }
  return seconds(bf16, factors);
}

Prediction compare(const auto& shape, Recipe recipe, const Factors& bf16_factors,
                   const Factors& factors, bool has_gate_to_fuse = true) {
  const StepWork bf16 = step_work(shape, std::nullopt);
  const StepWork fp8 = step_work(shape, recipe);
  Prediction prediction{step_seconds(bf16, bf16_factors), step_seconds(fp8, factors),
                        bf16.saved_bytes, fp8.saved_bytes};
  const double slow_host_seconds = calibration::kSlowHost * seconds(fp8.host, factors.host);
  const double compiled_seconds = seconds_if_compiled(bf16.device, bf16_factors.device, fp8.device,
                                                      factors.device, has_gate_to_fuse);
  const double margin = bf16.device.routing > 0 ? kMinSpeedupBesideRouting : kMinSpeedup;
  prediction.gains = prediction.bf16_seconds >=
                         kMinSpeedup * std::max(prediction.fp8_seconds, slow_host_seconds) &&
                     compiled_seconds >= margin * seconds(fp8.device, factors.device);
  return prediction;
}

}  // namespace

Prediction predict(const Projections& shape, Recipe recipe) {
  return compare(shape, recipe, calibration::kBf16, factors_of(recipe));
}

Prediction predict(const GatedMlpShape& shape, Recipe recipe) {
  return compare(shape, recipe, calibration::kBf16, factors_of(recipe), shape.is_gated);
}

Prediction predict(const GroupedLayerShape& shape, Recipe recipe) {
  return compare(shape, recipe, calibration::kBf16Experts, expert_factors_of(recipe));
}

Prediction predict(const ExpertsShape& shape, Recipe recipe) {
  return compare(shape, recipe, calibration::kBf16Experts, expert_factors_of(recipe));
}

double step_seconds(const StepWork& work, const Factors& factors) {
  // The host runs ahead of the GPU, so the slower of the two sets the pace.
  return std::max(seconds(work.device, factors.device), seconds(work.host, factors.host));
}

std::vector<std::string_view> calibration_cards() {
  return {calibration::kCards.begin(), calibration::kCards.end()};
}

std::vector<std::string_view> expert_calibration_cards() {
  return {calibration::kExpertCards.begin(), calibration::kExpertCards.end()};
}

}  // namespace octavo
