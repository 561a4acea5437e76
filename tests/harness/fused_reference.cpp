#include "harness/fused_reference.h"

#include <array>
#include <cmath>
#include <cstddef>
#include <limits>
#include <numbers>

namespace octavo {

std::ostream& operator<<(std::ostream& stream, Activation activation) {
  constexpr std::array kNames{"silu", "gelu", "gelu_tanh", "relu2", "relu"};
  return stream << kNames.at(static_cast<std::size_t>(activation));
}

}  // namespace octavo

namespace octavo::test {

void Estimate::set(Index index, double value, double bound) {
  values[index] = value;
  bounds[index] = bound + std::numeric_limits<float>::min();
}

Verdict is_within(std::string_view name, const Tensor& tensor, Estimate wanted) {
  const Array got = tensor.read();
  if (got.shape == wanted.values.shape) {
    for_each_index(got.shape, [&](Index index) {
      double& value = wanted.values[index];
      if (!std::isfinite(value) && !std::isfinite(got.value(index))) value = got.value(index);
    });
  }
  return has_values(name, tensor, wanted.values, wanted.bounds);
}

}  // namespace octavo::test

namespace octavo::test::reference {
namespace {

/// Of the size of the terms. It covers float32 sums, and the GPU's approximate functions.
constexpr double kError = 2e-5;
/// An activation is x times a factor from 0 to 1, whose far tail is only this exact.
constexpr double kFactorError = 1e-6;

struct Factor {
  double value;
  double slope;
};

Factor factor_of(Activation activation, double x) {
  if (activation == Activation::relu) return {x <= 0 ? 0.0 : 1.0, 0};
  if (activation == Activation::relu2) return x <= 0 ? Factor{0, 0} : Factor{x, 1};
  const double root = std::sqrt(2 / std::numbers::pi);
  if (activation == Activation::gelu) {
    return {std::erfc(-x / std::numbers::sqrt2) / 2, root / 2 * std::exp(-x * x / 2)};
  }
  if (activation == Activation::gelu_tanh) {
    const double tanh = std::tanh(root * (x + 0.044715 * x * x * x));
    return {(1 + tanh) / 2, (1 - tanh * tanh) / 2 * root * (1 + 3 * 0.044715 * x * x)};
  }
  const double value = 1 / (1 + std::exp(-x));
  return {value, value * (1 - value)};
}

double parameter_at(const std::optional<Array>& parameter, Index index) {
  return parameter ? parameter->value({0, 0, index.column}) : 0;
}

double weight_at(const Norm& norm, Index index) {
  return static_cast<double>(norm.weight_offset) + parameter_at(norm.weight, index);
}

Index row_of(Index index) { return {0, 0, index.row}; }

/// (x - mean) * inverse_rms.
Estimate standardized(const Norm& norm) {
  const Estimate means = mean(norm);
  const Reals inverse = inverse_rms(norm).values;
  Estimate result(norm.x.shape);
  for_each_index(norm.x.shape, [&](Index index) {
    const Index row = row_of(index);
    const double value = (norm.x.value(index) - means.values[row]) * inverse[row];
    result.values[index] = value;
    result.bounds[index] = kError * std::abs(value) + means.bounds[row] * inverse[row];
  });
  return result;
}

/// Of gradient * factors.
Estimate shares_of(const Array& gradient, const Estimate& factors, std::int64_t shares) {
  Estimate result({1, shares, gradient.shape.columns});
  for_each_index(gradient.shape, [&](Index index) {
    const Index share{0, index.row % shares, index.column};
    result.set(share, result.values[share] + gradient.value(index) * factors.values[index],
               result.bounds[share] + std::abs(gradient.value(index)) * factors.bounds[index]);
  });
  return result;
}

}  // namespace

Estimate mean(const Norm& norm) {
  Estimate result({1, 1, norm.x.shape.rows});
  if (!norm.is_centered) return result;
  for_each_index(norm.x.shape, [&](Index index) {
    const Index row = row_of(index);
    const double term = norm.x.value(index) / static_cast<double>(norm.x.shape.columns);
    result.values[row] += term;
    result.bounds[row] += kError * std::abs(term) + std::numeric_limits<float>::denorm_min();
  });
  return result;
}

Estimate inverse_rms(const Norm& norm) {
  const Reals means = mean(norm).values;
  Reals squares(means.shape);
  for_each_index(norm.x.shape, [&](Index index) {
    const double x = norm.x.value(index) - means[row_of(index)];
    squares[row_of(index)] += x * x;
  });
  Estimate result(squares.shape);
  for_each_index(squares.shape, [&](Index index) {
    const double variance = squares[index] / static_cast<double>(norm.x.shape.columns);
    const double value = 1 / std::sqrt(variance + norm.epsilon);
    result.set(index, value, kError * value);
  });
  return result;
}

Estimate normalized(const Norm& norm) {
  Estimate result = standardized(norm);
  for_each_index(norm.x.shape, [&](Index index) {
    const double weight = weight_at(norm, index);
    const double bias = parameter_at(norm.bias, index);
    result.set(index, result.values[index] * weight + bias,
               result.bounds[index] * std::abs(weight) + kError * std::abs(bias));
  });
  return result;
}

Estimate norm_input_gradient(const Norm& norm, const Array& gradient) {
  const Reals inverse = inverse_rms(norm).values;
  const Estimate unit = standardized(norm);
  const auto weighted = [&](Index index) { return gradient.value(index) * weight_at(norm, index); };
  Estimate along_x(inverse.shape);
  Estimate centering(inverse.shape);
  for_each_index(gradient.shape, [&](Index index) {
    const Index row = row_of(index);
    const double term = weighted(index) / static_cast<double>(gradient.shape.columns);
    along_x.values[row] += term * unit.values[index];
    along_x.bounds[row] += std::abs(term) * unit.bounds[index];
    if (!norm.is_centered) return;
    centering.values[row] += term;
    centering.bounds[row] += kError * std::abs(term);
  });
  Estimate result(gradient.shape);
  for_each_index(gradient.shape, [&](Index index) {
    const Index row = row_of(index);
    const double value =
        weighted(index) - centering.values[row] - unit.values[index] * along_x.values[row];
    const double bound = kError * std::abs(weighted(index)) + centering.bounds[row] +
                         unit.bounds[index] / kError * along_x.bounds[row];
    result.set(index, inverse[row] * value, inverse[row] * bound);
  });
  return result;
}

Estimate norm_weight_shares(const Norm& norm, const Array& gradient, std::int64_t shares) {
  return shares_of(gradient, standardized(norm), shares);
}

Estimate norm_bias_shares(const Array& gradient, std::int64_t shares) {
  Estimate ones(gradient.shape);
  for_each_index(gradient.shape, [&](Index index) { ones.set(index, 1, kError); });
  return shares_of(gradient, ones, shares);
}

Estimate multiply_add(Estimate x, float multiplier, const std::optional<Array>& addend) {
  for_each_index(x.values.shape, [&](Index index) {
    const double term = addend ? addend->value(index) : 0;
    x.set(index, x.values[index] * multiplier + term,
          x.bounds[index] * std::abs(multiplier) + kError * std::abs(term));
  });
  return x;
}

Estimate activated_times(Activation activation, const Array& gate, const Array& factor) {
  Estimate result(gate.shape);
  for_each_index(gate.shape, [&](Index index) {
    const double x = gate.value(index);
    const double ungated = x * factor.value(index);
    const double value = ungated * factor_of(activation, x).value;
    result.set(index, value, kError * std::abs(value) + kFactorError * std::abs(ungated));
  });
  return result;
}

Estimate gate_gradient(Activation activation, const Array& gate, const Array& up,
                       const Array& gradient) {
  Estimate result(gate.shape);
  for_each_index(gate.shape, [&](Index index) {
    const double x = gate.value(index);
    const Factor factor = factor_of(activation, x);
    const double size = static_cast<double>(gradient.value(index)) * up.value(index);
    const double slope = factor.value + x * factor.slope;
    const double bound = kError * std::abs(size);
    result.set(index, size * slope, activation == Activation::relu2 ? bound * slope : bound);
  });
  return result;
}

Estimate squared_relu(const Array& gate) {
  Estimate result(gate.shape);
  for_each_index(gate.shape, [&](Index index) {
    const double x = gate.value(index);
    result.values[index] = x <= 0 ? 0 : x * x;
  });
  return result;
}

Estimate squared_relu_gradient(const Array& gate, const Array& gradient) {
  Estimate result(gate.shape);
  for_each_index(gate.shape, [&](Index index) {
    const double x = gate.value(index);
    result.values[index] = x <= 0 ? 0 : 2 * x * gradient.value(index);
  });
  return result;
}

}  // namespace octavo::test::reference
