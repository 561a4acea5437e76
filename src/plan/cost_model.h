// Predicts from shapes alone whether FP8 pays, so that every rank and every device agrees.
#pragma once

#include <string_view>
#include <vector>

#include "plan/recipe.h"
#include "plan/step_work.h"

namespace octavo {

/// The predicted cost of a forward and a backward pass in eager mode.
struct Prediction {
  double bf16_seconds = 0;
  double fp8_seconds = 0;
  double bf16_saved_bytes = 0;
  double fp8_saved_bytes = 0;
  /// Whether the gain exceeds the model's error, even on a slow host or against compiled bf16.
  bool gains = false;

  double speedup() const { return bf16_seconds / fp8_seconds; }
};

Prediction predict(const Projections& shape, Recipe recipe);
Prediction predict(const GatedMlpShape& shape, Recipe recipe);
/// Grouped layers and experts don't take `tensorwise`.
Prediction predict(const GroupedLayerShape& shape, Recipe recipe);
Prediction predict(const ExpertsShape& shape, Recipe recipe);

/// Calibration factors: each term's measured time over its nominal time.
struct Factors {
  DeviceTerms device;
  HostTerms host;
};

double step_seconds(const StepWork& work, const Factors& factors);

/// The GPUs whose measurements the compiled factors were fitted to.
std::vector<std::string_view> calibration_cards();
/// The GPUs that the experts' own factors were fitted to. If empty, they use the dense layers'.
std::vector<std::string_view> expert_calibration_cards();

}  // namespace octavo
