// The operations that a GEMM can fuse into its epilogue, after the scales and the bias.
#pragma once

#include <optional>

#include "numerics/activation.h"
#include "numerics/dropout.h"
#include "octavo/view.h"

namespace octavo {

/// dropout(a bᵀ), as a LoRA adapter adds it to a product. Both are bfloat16, with aligned rows.
struct LowRankTerm {
  View a;  ///< [1, M, rank]
  View b;  ///< [1, N, rank]
  Dropout dropout = {};

  constexpr explicit operator bool() const { return a.shape.columns > 0; }
};

/// result = activation((sums + low_rank) * multiplier + residual), in float32. Each part may be
/// absent.
struct EpilogueFusion {
  View residual;  ///< of the output's shape, with aligned rows; absent if its data is null
  std::optional<Activation> activation;  ///< any but `relu2`
  float* amax = nullptr;                 ///< raised to the result's largest magnitude
  /// Set if the output is FP8. The result is then cast as `quantize` casts with a given scale.
  const float* out_scale = nullptr;
  bool saturates_infinities = false;  ///< in that cast, as a clamp before it would
  float multiplier = 1;               ///< only with a residual
  /// Only for one matrix of floats whose K isn't split. Step scales then need e4m3 on both sides,
  /// and b is never e5m2.
  LowRankTerm low_rank = {};

  constexpr bool marks_infinities() const { return out_scale != nullptr && !saturates_infinities; }

  constexpr explicit operator bool() const {
    return residual.data != nullptr || activation || amax != nullptr || out_scale != nullptr ||
           low_rank;
  }
};

}  // namespace octavo
