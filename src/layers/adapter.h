// A LoRA adapter beside a layer's weight, with A [rank, K] and B [N, rank]:
//
//   T = dropout(X) Aᵀ          Y  += scale T Bᵀ
//   dT = scale G B             dX += dropout(dT A)
//   dB = scale Gᵀ T            dA = dTᵀ dropout(X)
//
// All six products have 16-bit operands. Those for Y and dX are added inside the layer's own
// products. Only T is saved: X and the mask are computed again.
#pragma once

#include <optional>

#include "ops/call.h"
#include "plan/epilogue_fusion.h"

namespace octavo {

/// Not with groups. K is a multiple of 8.
struct Adapter {
  View first;   ///< A
  View second;  ///< B
  float scale = 1;
  Dropout dropout = {};
  View inner;  ///< T, in bfloat16 with aligned rows. The forward pass writes it.
  // For the backward pass, which spends no work on one that is absent.
  std::optional<View> first_gradient = {};
  std::optional<View> second_gradient = {};

  bool needs_gradient() const { return first_gradient || second_gradient; }
};

/// For a layer whose output has this shape.
void check_adapter(const Checks& check, const Adapter& adapter, Shape out, std::int64_t features);

/// Computes T from an X that the GEMM can read. The term's memory lasts for the caller's scope.
LowRankTerm find_output_term(Call& call, const Adapter& adapter, const View& x);

/// One adapter's backward steps, in this order. Without an adapter they do nothing.
class AdapterProducts {
 public:
  /// Takes room for dT. `multiplier` is that of the layer's residual sum.
  AdapterProducts(Call& call, const std::optional<Adapter>& adapter, float multiplier);

  explicit operator bool() const { return adapter_.has_value(); }
  bool reads_input() const { return adapter_ && adapter_->first_gradient; }

  /// Finds dB, and dT if dA or the input needs it.
  void read_gradient(const View& gradient, bool passes_down) const;
  /// Its memory lasts for the caller's scope.
  LowRankTerm input_term() const;
  /// `x` is row-major. `transposed` caches its transpose for adapters without dropout.
  void find_first_gradient(const View& x, std::optional<View>& transposed) const;

 private:
  Call& call_;
  const std::optional<Adapter>& adapter_;
  float gain_ = 1;
  View inner_gradient_;
};

}  // namespace octavo
