// The jobs that turn a chunk of logits into losses, and into the FP8 forms of their gradient.
#pragma once

#include <cstdint>

#include "numerics/cross_entropy.h"
#include "plan/cast_jobs.h"

namespace octavo {

/// A chunk of tokens.
struct Logits {
  /// Not empty, in float16. Its rows are aligned, and padded with anything to whole chunks of 8.
  View values;
  LogitTransform transform;
  Smoothing smoothing;
  TokenSoftmax* softmaxes = nullptr;  ///< one for each row
};

struct Targets {
  Indices classes;
  std::int64_t ignored = 0;
};

/// Reads each row once, and writes its softmax and its loss. An ignored row isn't read, and has a
/// loss of 0. Another class outside the row gets NaN for both.
struct TokenLossJob {
  Logits logits;
  Targets targets;
  std::int64_t first_token = 0;    ///< the first row's place in `targets`, `weights` and `losses`
  const float* weights = nullptr;  ///< contiguous; 1 if absent
  float* losses = nullptr;         ///< contiguous; optional

  /// The softmax of a row that isn't ignored. A class out of range is replaced, so it can be read.
  OCTAVO_HOST_DEVICE TokenSoftmax softmax(std::int64_t row, float largest, float sum) const {
    const std::int64_t target = targets.classes[first_token + row];
    const bool exists = target >= 0 && target < logits.values.shape.columns;
    return {largest, exists ? logf(sum) : canonical_nan(),
            weights != nullptr ? weights[first_token + row] : 1.0F,
            exists ? static_cast<int>(target) : 0};
  }

  constexpr bool ignores(std::int64_t row) const {
    return targets.classes[first_token + row] == targets.ignored;
  }

  constexpr void write(std::int64_t row, const TokenSoftmax& softmax, float loss) const {
    logits.softmaxes[row] = softmax;
    if (losses != nullptr) losses[first_token + row] = loss;
  }
};

/// A TileCastJob whose input is the logits' gradient, rounded to bfloat16. That has the range which
/// small probabilities need, and float16 lacks. The job may overwrite the logits.
struct LogitGradientJob {
  Logits logits;
  CastForms forms;  ///< in e4m3, and local to tiles
  float* tile_column_sums = nullptr;
  CounterReset reset;
};

/// Adds up the tokens' losses in float64, in a fixed order. There may be no tokens.
struct LossSumJob {
  const float* losses = nullptr;
  Targets targets;
  bool is_mean = false;  ///< over the tokens that aren't ignored
  float* loss = nullptr;
  float* gradient_factor = nullptr;  ///< what turns the gradients of the sum into those of `loss`

  /// As in PyTorch, the mean of no tokens is NaN, and its gradients are zero.
  constexpr void write(double sum, double count) const {
    *loss = static_cast<float>(is_mean ? sum / count : sum);
    *gradient_factor = is_mean && count > 0 ? static_cast<float>(1 / count) : 1.0F;
  }
};

}  // namespace octavo
