#include "plan/cost_model.h"

#include <algorithm>
#include <optional>

#include "plan/calibration.h"

namespace octavo {
namespace {

// A smaller predicted gain is within the model's error, and could be a loss.
constexpr double kLeastSpeedup = 1.05;

double seconds(const DeviceTerms& work, const DeviceTerms& factors) {
  return work.arithmetic * factors.arithmetic + work.stalls * factors.stalls +
         work.copies * factors.copies + work.norm * factors.norm + work.gate * factors.gate +
         work.launches * factors.launches;
}

double seconds(const HostTerms& work, const HostTerms& factors) {
  return work.layer * factors.layer + work.projections * factors.projections +
         work.norm * factors.norm + work.gate * factors.gate;
}

const Factors& factors_of(Recipe recipe) {
  if (recipe == Recipe::rowwise) return calibration::kRowwise;
  return recipe == Recipe::tensorwise ? calibration::kTensorwise : calibration::kBlockwise;
}

/// A compiler makes one kernel a pass of bf16's norm, and of its gate. What FP8 gains only by
/// fusing those would be a loss in a compiled model, or in a CUDA graph.
DeviceTerms as_if_compiled(DeviceTerms bf16) {
  constexpr double kNormBytesLeft = 10.0 / 128;
  constexpr double kGateBytesLeft = 16.0 / 28;
  bf16.norm *= kNormBytesLeft;
  bf16.gate *= kGateBytesLeft;
  return bf16;
}

Prediction compare(const StepWork& bf16, const StepWork& fp8, const Factors& factors) {
  Prediction prediction{step_seconds(bf16, calibration::kBf16), step_seconds(fp8, factors),
                        bf16.saved_bytes, fp8.saved_bytes};
  const double slow_host_seconds = calibration::kSlowHost * seconds(fp8.host, factors.host);
  const double compiled_seconds = seconds(as_if_compiled(bf16.device), calibration::kBf16.device);
  prediction.gains = prediction.bf16_seconds >=
                         kLeastSpeedup * std::max(prediction.fp8_seconds, slow_host_seconds) &&
                     compiled_seconds >= kLeastSpeedup * seconds(fp8.device, factors.device);
  return prediction;
}

}  // namespace

Prediction predict(const Projections& shape, Recipe recipe) {
  return compare(step_work(shape, std::nullopt), step_work(shape, recipe), factors_of(recipe));
}

Prediction predict(const GatedMlpShape& shape, Recipe recipe) {
  return compare(step_work(shape, std::nullopt), step_work(shape, recipe), factors_of(recipe));
}

double step_seconds(const StepWork& work, const Factors& factors) {
  // The host runs ahead of the GPU, so the slower of the two sets the pace.
  return std::max(seconds(work.device, factors.device), seconds(work.host, factors.host));
}

std::vector<std::string_view> calibration_cards() {
  return {calibration::kCards.begin(), calibration::kCards.end()};
}

}  // namespace octavo
