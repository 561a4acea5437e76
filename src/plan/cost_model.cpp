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
// FP8's short kernels are predicted too slow: Gemma-3-1B's q, k and v should lengthen their layer's
// by 3 to 4%, and on an H200 they didn't.
constexpr double kMaxHiddenSlowdown = 1.04;
// On a GPU that is known only by its data sheet, a gain must hold even if FP8's kernels take this
// much longer than predicted.
constexpr double kDataSheetMargin = 1.10;

double worst_device_seconds(const Cost& fp8, const DeviceProperties& gpu) {
  return fp8.device_seconds * (gpu.is_calibrated ? 1 : kDataSheetMargin);
}

double seconds(const DeviceTerms& work, const DeviceTerms& factors) {
  return work.arithmetic * factors.arithmetic + work.stalls * factors.stalls +
         work.copies * factors.copies + work.norm * factors.norm + work.gate * factors.gate +
         work.launches * factors.launches + work.routing * factors.routing;
}

double seconds(const HostTerms& work, const HostTerms& factors) {
  return work.layer * factors.layer + work.projections * factors.projections +
         work.norm * factors.norm + work.gate * factors.gate + work.routing * factors.routing;
}

/// The recipe `backward` runs the kernels of `rowwise`, and isn't calibrated on its own.
const Factors& factors_of(Recipe recipe) {
  if (recipe == Recipe::rowwise || recipe == Recipe::backward) return calibration::kRowwise;
  return recipe == Recipe::tensorwise ? calibration::kTensorwise : calibration::kBlockwise;
}

const Factors& expert_factors_of(Recipe recipe) {
  return recipe == Recipe::blockwise ? calibration::kBlockwiseExperts
                                     : calibration::kRowwiseExperts;
}

/// The shares of their bytes that a compiler's fusion leaves to two of bf16's terms.
struct BytesLeft {
  double norm = 10.0 / 128;
  double gate = 16.0 / 28;
};

/// The time of bf16 under a compiler, which fuses the norm, and the gate, into one kernel for each
/// pass. What FP8 gains only by that fusion would be a loss in a compiled model or a CUDA graph.
/// Cheaper routing and its fewer launches don't count either, because transformers' routing changes
/// from one release to the next.
double seconds_if_compiled(DeviceTerms bf16, const DeviceTerms& factors, const DeviceTerms& fp8,
                           const DeviceTerms& fp8_factors, BytesLeft left) {
  bf16.norm *= left.norm;
  bf16.gate *= left.gate;
  if (bf16.routing > 0) {
    bf16.launches = fp8.launches * fp8_factors.launches / factors.launches;
    bf16.routing = fp8.routing * fp8_factors.routing / factors.routing;
    // The experts' gate and up are halves of one matrix, which only eager kernels read slowly.
    // A compiled one moves its bytes as fast as FP8's.
    bf16.gate *= fp8_factors.gate / factors.gate;
  }
  return seconds(bf16, factors);
}

struct Contender {
  StepWork work;
  const Factors& factors;
};

/// `margin` is the least speed-up over compiled bf16.
Prediction compare(const Contender& bf16, const Contender& fp8, double margin, BytesLeft left,
                   const DeviceProperties& gpu) {
  Prediction prediction{cost_of(bf16.work, bf16.factors), cost_of(fp8.work, fp8.factors)};
  const double device_seconds = worst_device_seconds(prediction.fp8, gpu);
  const double slow_host_seconds = calibration::kSlowHost * prediction.fp8.host_seconds;
  const double compiled_seconds = seconds_if_compiled(bf16.work.device, bf16.factors.device,
                                                      fp8.work.device, fp8.factors.device, left);
  prediction.kernels_gain = compiled_seconds >= margin * device_seconds;
  prediction.gains =
      prediction.bf16.seconds() >= kMinSpeedup * std::max(device_seconds, slow_host_seconds) &&
      prediction.kernels_gain;
  return prediction;
}

Prediction compare_dense(const auto& shape, Recipe recipe, const DeviceProperties& gpu,
                         BytesLeft left = {}) {
  return compare({step_work(shape, std::nullopt, gpu), calibration::kBf16},
                 {step_work(shape, recipe, gpu), factors_of(recipe)}, kMinSpeedup, left, gpu);
}

Prediction compare_grouped(const auto& shape, Recipe recipe, const DeviceProperties& gpu,
                           double margin) {
  return compare({step_work(shape, std::nullopt, gpu), calibration::kBf16Experts},
                 {step_work(shape, recipe, gpu), expert_factors_of(recipe)}, margin, {}, gpu);
}

}  // namespace

Cost operator+(const Cost& first, const Cost& second) {
  return {first.device_seconds + second.device_seconds, first.host_seconds + second.host_seconds,
          first.saved_bytes + second.saved_bytes,
          std::max(first.scratch_bytes, second.scratch_bytes)};
}

Prediction predict(const Projections& shape, Recipe recipe, const DeviceProperties& gpu) {
  return compare_dense(shape, recipe, gpu);
}

Prediction predict(const GatedMlpShape& shape, Recipe recipe, const DeviceProperties& gpu) {
  // An activation on its own is one kernel already.
  return compare_dense(shape, recipe, gpu, shape.is_gated ? BytesLeft{} : BytesLeft{.gate = 1});
}

Prediction predict(const GroupedLayerShape& shape, Recipe recipe, const DeviceProperties& gpu) {
  return compare_grouped(shape, recipe, gpu, kMinSpeedup);
}

Prediction predict(const ExpertsShape& shape, Recipe recipe, const DeviceProperties& gpu) {
  return compare_grouped(shape, recipe, gpu, kMinSpeedupBesideRouting);
}

Prediction predict(const HeadShape& shape, const DeviceProperties& gpu) {
  // A compiled loss reads the logits twice and writes their gradient, and a soft cap costs it
  // nothing. It still stores them whole, so a fused head only has to be as fast.
  constexpr BytesLeft kLeft{.norm = 6.0 / 36, .gate = 0};
  return compare({step_work(shape, false, gpu), calibration::kBf16},
                 {step_work(shape, true, gpu), calibration::kRowwise}, 1, kLeft, gpu);
}

Cost predict(const SurroundingShape& shape, bool is_fused, const DeviceProperties& gpu) {
  return cost_of(step_work(shape, is_fused, gpu), calibration::kBf16);
}

bool gains_in_scope(const Cost& with_bf16, const Cost& with_fp8, const DeviceProperties& gpu) {
  // A scope records its plain layers too, so they cost the host no less than a block in FP8. Longer
  // kernels cost nothing while the GPU waits for the host. A compiler or a CUDA graph ends that
  // wait, so they may only be longer by less than the model's error, where that is known.
  const double device_seconds = with_fp8.device_seconds;
  const double max_slowdown = gpu.is_calibrated ? kMaxHiddenSlowdown : 1;
  const bool is_no_slower = device_seconds <= with_bf16.seconds() &&
                            device_seconds <= max_slowdown * with_bf16.device_seconds;
  return is_no_slower && with_fp8.saved_bytes < with_bf16.saved_bytes;
}

Cost cost_of(const StepWork& work, const Factors& factors) {
  return {seconds(work.device, factors.device), seconds(work.host, factors.host), work.saved_bytes,
          work.scratch_bytes};
}

std::vector<std::string_view> calibration_cards() {
  return {calibration::kCards.begin(), calibration::kCards.end()};
}

std::vector<std::string_view> expert_calibration_cards() {
  return {calibration::kExpertCards.begin(), calibration::kExpertCards.end()};
}

}  // namespace octavo
