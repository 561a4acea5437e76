// What the fused jobs compute, in float64 and from the textbook formulas.
#pragma once

#include <optional>
#include <ostream>
#include <string_view>

#include "harness/compare.h"
#include "numerics/activation.h"

namespace octavo {

std::ostream& operator<<(std::ostream& stream, Activation activation);

}  // namespace octavo

namespace octavo::test {

inline constexpr Activation kActivations[] = {Activation::silu, Activation::gelu,
                                              Activation::gelu_tanh};
inline constexpr Activation kMlpActivations[] = {
    Activation::silu, Activation::gelu, Activation::gelu_tanh, Activation::relu, Activation::relu2};

/// Exact values, and how far float32 arithmetic may stray from each before it is rounded.
struct Estimate {
  explicit Estimate(Shape shape) : values(shape), bounds(shape) {}

  void set(Index index, double value, double bound);

  Reals values;
  Reals bounds;
};

/// As `has_values`, but any value that isn't finite may stand for another.
Verdict is_within(std::string_view name, const Tensor& tensor, Estimate wanted);

}  // namespace octavo::test

namespace octavo::test::reference {

struct Norm {
  Array x;
  std::optional<Array> weight;
  float weight_offset;
  float epsilon;
  std::optional<Array> bias = {};
  bool is_centered = false;
};

/// One row each. The mean is zero unless the norm is centered.
Estimate mean(const Norm& norm);
Estimate inverse_rms(const Norm& norm);
Estimate normalized(const Norm& norm);
Estimate norm_input_gradient(const Norm& norm, const Array& gradient);
Estimate norm_weight_shares(const Norm& norm, const Array& gradient, std::int64_t shares);
Estimate norm_bias_shares(const Array& gradient, std::int64_t shares);

/// x * multiplier + addend.
Estimate multiply_add(Estimate x, float multiplier, const std::optional<Array>& addend = {});

/// activation(gate) * factor: the product, or with its gradient as the factor, up's gradient.
Estimate activated_times(Activation activation, const Array& gate, const Array& factor);
Estimate gate_gradient(Activation activation, const Array& gate, const Array& up,
                       const Array& gradient);

/// Each is one product, so float32 has nothing to stray by.
Estimate squared_relu(const Array& gate);
Estimate squared_relu_gradient(const Array& gate, const Array& gradient);

}  // namespace octavo::test::reference
