// down(relu(up(X))²), with the activation A pruned to 2:4. It is all that is saved of the middle.
//
//   H  = X W1ᵀ    dense       dA  = G W2     dense
//   Y  = A W2ᵀ    sparse      dX  = dH W1    sparse: dH = dA * 2 sqrt(A) has A's places
//                             dW2 = (Aᵀ G)ᵀ  sparse along tokens: see TokenPruneJob
//                             dW1 = dHᵀ X    the same
//
// X, A, G and dH are cast once, by rows, with powers of two. Without pruning, the same block is a
// gated MLP whose activation is `relu2`.
#pragma once

#include <optional>

#include "layers/projections.h"
#include "ops/sparse.h"

namespace octavo {

/// Neither pass takes a norm or offsets. No weight's scales are saved: leave those views empty.
struct SparseMlpForward {
  ForwardInput input;
  ForwardLayer up;  ///< of its `y` only the dtype is read, which H and dA have in the workspace
  ForwardLayer down;
  /// Its rows of codes have memory up to a multiple of 16.
  SparseView activation;
  View counts;  ///< contiguous float32 of [M, 2], written: see PruningCounts
};

struct SparseMlpBackward {
  BackwardInput input;
  BackwardLayer up;
  BackwardLayer down;
  View gradient;  ///< dA has its dtype
  SparseView activation;
};

void sparse_mlp_forward(const SparseMlpForward& mlp, const Context& context);
void sparse_mlp_backward(const SparseMlpBackward& mlp, const Context& context);

}  // namespace octavo
