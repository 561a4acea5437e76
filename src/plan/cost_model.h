// Predicts from shapes alone whether FP8 pays, so that every rank and every device agrees.
#pragma once

#include <string_view>
#include <vector>

#include "plan/recipe.h"
#include "plan/step_work.h"

namespace octavo {

/// Of a forward and a backward pass in eager mode.
struct Prediction {
  double bf16_seconds = 0;
  double fp8_seconds = 0;
  double bf16_saved_bytes = 0;
  double fp8_saved_bytes = 0;
  /// Whether the gain exceeds the model's error, even on a slow host, or beside compiled bf16.
  bool gains = false;

  double speedup() const { return bf16_seconds / fp8_seconds; }
};

Prediction predict(const Projections& shape, Recipe recipe);
Prediction predict(const GatedMlpShape& shape, Recipe recipe);
/// The recipe of these two isn't `tensorwise`.
Prediction predict(const GroupedLayerShape& shape, Recipe recipe);
Prediction predict(const ExpertsShape& shape, Recipe recipe);

/// How many times its nominal seconds each term takes.
struct Factors {
  DeviceTerms device;
  HostTerms host;
};

double step_seconds(const StepWork& work, const Factors& factors);

/// The GPUs whose measurements the compiled factors were fitted to.
std::vector<std::string_view> calibration_cards();
/// Experts have factors of their own. With no card, those are the dense layers' factors.
std::vector<std::string_view> expert_calibration_cards();

}  // namespace octavo
