// The last linear layer of a language model with its cross-entropy, for X [M, K] and W [V, K].
//
// Its arithmetic is that of the recipe `backward`, since FP8 logits harm a pretrained model and FP8
// gradients don't. The logits are never stored whole: see plan/head_plan.h.
#pragma once

#include <optional>

#include "octavo/context.h"
#include "plan/loss_jobs.h"

namespace octavo {

struct Head {
  View x;
  View weight;
  std::optional<View> bias;
  /// A class outside the vocabulary is an error on the CPU. On a GPU it gives NaN.
  Targets targets;
  double label_smoothing = 0;
  LogitTransform transform;
  DType dtype = DType::bfloat16;  ///< the layer's own, which decides the operands'
};

/// Of any float dtypes. No work is spent on one that is absent.
struct HeadGradients {
  std::optional<View> x;
  /// Beyond `max_single_span` tokens it is summed in float32, in place if that is its dtype.
  std::optional<View> weight;
  std::optional<View> bias;
};

/// Writes each token's loss to contiguous floats.
void find_token_losses(const Head& head, float* losses, const Context& context);

/// The backward pass of that, from a gradient for each loss. It computes the logits again.
void differentiate_token_losses(const Head& head, const float* incoming,
                                const HeadGradients& gradients, const Context& context);

/// A sum or a mean gives all tokens one gradient, so the forward pass can find those of X and W but
/// for a factor, while it has the logits.
struct ReducedLoss {
  float* loss = nullptr;
  HeadGradients of_sum;
  float* gradient_factor = nullptr;  ///< see LossSumJob
};

void find_reduced_loss(const Head& head, bool is_mean, const ReducedLoss& out,
                       const Context& context);

/// The backward pass of that, from one gradient. It reads of `saved` only what `gradients` need.
void differentiate_reduced_loss(const ReducedLoss& saved, const float* incoming,
                                const HeadGradients& gradients, const Context& context);

}  // namespace octavo
