// A step of AdamW whose moments may be FP8.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "octavo/context.h"
#include "plan/adamw_job.h"

namespace octavo {

/// The first moment and the second's root as e4m3, with scales for each tile of a row. Without
/// scales, both moments in float32. All are contiguous, and zeros before the first step.
struct AdamWState {
  std::int64_t* steps = nullptr;
  View first;
  View second;
  std::optional<View> first_scales;
  std::optional<View> root_scales;
};

struct AdamWParameter {
  View weight;  ///< one matrix, with any strides, as is the gradient
  View gradient;
  std::uint32_t number = 0;  ///< among the optimizer's parameters
  AdamWState state;
  AdamWSettings settings;
  const float* learning_rate = nullptr;  ///< on the device, in place of the settings'
  std::optional<ShardOrigin> origin;
};

/// Changes nothing unless every parameter passes its checks.
void step_adamw(std::span<const AdamWParameter> parameters, const LossScaling& scaling,
                const Context& context);

}  // namespace octavo
