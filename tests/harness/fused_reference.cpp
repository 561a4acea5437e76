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

double weight_at(const Norm& norm, Index index) {
  return static_cast<double>(norm.weight_offset) + norm.weight.value({0, 0, index.column});
}

Index row_of(Index index) { return {0, 0, index.row}; }

}  // namespace

Estimate inverse_rms(const Norm& norm) {
  Reals squares({1, 1, norm.x.shape.rows});
  for_each_index(norm.x.shape, [&](Index index) {
    const double x = norm.x.value(index);
    squares[row_of(index)] += x * x;
  });
  Estimate result(squares.shape);
  for_each_index(squares.shape, [&](Index index) {
    const double mean = squares[index] / static_cast<double>(norm.x.shape.columns);
    const double value = 1 / std::sqrt(mean + norm.epsilon);
    result.set(index, value, kError * value);
  });
  return result;
}

Estimate normalized(const Norm& norm) {
  const Reals inverse = inverse_rms(norm).values;
  Estimate result(norm.x.shape);
  for_each_index(norm.x.shape, [&](Index index) {
    const double value = norm.x.value(index) * inverse[row_of(index)] * weight_at(norm, index);
    result.set(index, value, kError * std::abs(value));
  });
  return result;
}

Estimate norm_input_gradient(const Norm& norm, const Array& gradient) {
  const Reals inverse = inverse_rms(norm).values;
  const auto unit = [&](Index index) { return norm.x.value(index) * inverse[row_of(index)]; };
  const auto weighted = [&](Index index) { return gradient.value(index) * weight_at(norm, index); };
  Reals means(inverse.shape);
  Reals sizes(inverse.shape);
  for_each_index(gradient.shape, [&](Index index) {
    const double term = weighted(index) * unit(index) / static_cast<double>(gradient.shape.columns);
    means[row_of(index)] += term;
    sizes[row_of(index)] += std::abs(term);
  });
  Estimate result(gradient.shape);
  for_each_index(gradient.shape, [&](Index index) {
    const Index row = row_of(index);
    const double size = std::abs(weighted(index)) + std::abs(unit(index)) * sizes[row];
    result.set(index, inverse[row] * (weighted(index) - unit(index) * means[row]),
               kError * inverse[row] * size);
  });
  return result;
}

Estimate norm_weight_shares(const Norm& norm, const Array& gradient, std::int64_t shares) {
  const Reals inverse = inverse_rms(norm).values;
  Estimate result({1, shares, gradient.shape.columns});
  for_each_index(gradient.shape, [&](Index index) {
    const double term = inverse[row_of(index)] * norm.x.value(index) * gradient.value(index);
    const Index share{0, index.row % shares, index.column};
    result.set(share, result.values[share] + term, result.bounds[share] + kError * std::abs(term));
  });
  return result;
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
    result.set(index, size * (factor.value + x * factor.slope), kError * std::abs(size));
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
