// Casts of values that are computed on the way, and the gradients that go with them.
//
// The matrices may be empty, and are otherwise as plan/fused_jobs.h wants them. What its jobs can't
// make is stored in the workspace, and cast from there.
#pragma once

#include <optional>

#include "ops/cast.h"
#include "plan/fused_jobs.h"

namespace octavo {

void cast(Call& call, const RmsNorm& norm, const CastRequest& request);
void cast(Call& call, const GatedProduct& product, const CastRequest& request);
void cast(Call& call, const GatheredRows& rows, const CastRequest& request);

struct GatedGradientRequest {
  CastRequest gate_gradient;
  CastRequest up_gradient;
  CastRequest product;
  Groups groups = {};  ///< those of all three
  /// Of the row weights: one row, in the order of the choices.
  std::optional<View> weight_gradient = {};
  const int* choice_of_row = nullptr;
};

/// `gradient` is the product's.
void cast_gated_gradient(Call& call, const GatedProduct& product, const View& gradient,
                         const GatedGradientRequest& request);

void find_norm_gradient(Call& call, const RmsNorm& norm, const View& gradient,
                        const std::optional<View>& x_gradient,
                        const std::optional<View>& weight_gradient);

}  // namespace octavo
