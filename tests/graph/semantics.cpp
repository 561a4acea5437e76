#include "graph/semantics.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>
#include <stdexcept>
#include <utility>

#include "numerics/formats.h"

namespace octavo::graph {
namespace {

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

double saturate_to(DType fp8, double value) {
  return visit_fp8(fp8, [&]<typename Code>(Code) {
    return to_float(from_float<Code>(static_cast<float>(value)));
  });
}

/// The activation by its definition, not by the kernels' approximation.
double activated(Activation kind, double x) {
  using std::numbers::pi;
  using std::numbers::sqrt2;
  switch (kind) {
    case Activation::relu: return x <= 0 ? 0 : x;
    case Activation::relu2: return x <= 0 ? 0 : x * x;
    case Activation::gelu: return x * std::erfc(-x / sqrt2) / 2;
    case Activation::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x))) / 2;
    default: return x / (1 + std::exp(-x));
  }
}

template <typename Function>
Tensor map(Tensor tensor, const Function& function) {
  for (double& element : tensor.elements) element = function(element);
  return tensor;
}

template <typename Function>
Tensor combine(Tensor left, const Tensor& right, const Function& function) {
  std::ranges::transform(left.elements, right.elements, left.elements.begin(), function);
  return left;
}

Tensor gather(const Tensor& source, const Numbers& shape,
              const std::function<std::int64_t(int, std::int64_t)>& offset) {
  Tensor tensor{shape, {}};
  for (const std::int64_t place : offsets_of(shape, offset)) {
    tensor.elements.push_back(source.elements.at(place));
  }
  return tensor;
}

/// Repeats each entry `runs[axis]` times. Axes of length 1, and missing leading ones, stretch.
Tensor spread(const Tensor& source, const Numbers& shape, const Numbers& runs) {
  const Numbers strides = row_major_strides(source.shape);
  const int added = static_cast<int>(shape.size() - source.shape.size());
  return gather(source, shape, [&](int axis, std::int64_t index) -> std::int64_t {
    if (axis < added || source.shape[axis - added] == 1) return 0;
    return index / runs[axis] * strides[axis - added];
  });
}

Tensor stretch(const Tensor& source, const Numbers& shape) {
  return spread(source, shape, Numbers(shape.size(), 1));
}

Tensor scaled(const Tensor& codes, const Tensor& scale, const Numbers& runs) {
  return combine(codes, spread(scale, codes.shape, runs), std::multiplies());
}

Tensor real_values(const Tensor& codes, const Tensor& scale, Granularity granularity) {
  using enum Granularity;
  Numbers runs(codes.shape.size(), 1);
  if (granularity == block || granularity == column_tile) runs[runs.size() - 2] = kTileLength;
  if (granularity == block || granularity == row_tile) runs.back() = kTileLength;
  return scaled(codes, scale, runs);
}

double largest(const Tensor& tensor, double initial) {
  double maximum = initial;
  for (const double element : tensor.elements) {
    if (std::isnan(element)) return kNan;
    maximum = std::max(maximum, element);
  }
  return maximum;
}

Tensor magnitudes(const Tensor& tensor) {
  return map(tensor, [](double element) { return std::abs(element); });
}

Tensor multiply(const Tensor& a, const Tensor& b, const Numbers& shape) {
  const std::int64_t depth = a.shape.back();
  const std::int64_t columns = shape.back();
  const std::int64_t rows = shape[shape.size() - 2];
  Tensor result = stretch({{}, {0}}, shape);
  for (std::int64_t row = 0; row * columns < std::ssize(result.elements); ++row) {
    const std::int64_t matrix = b.shape.size() > 2 ? row / rows : 0;
    double* sums = result.elements.data() + row * columns;
    for (std::int64_t step = 0; step < depth; ++step) {
      const double factor = a.elements[row * depth + step];
      const double* terms = b.elements.data() + (matrix * depth + step) * columns;
      for (std::int64_t column = 0; column < columns; ++column) {
        sums[column] += factor * terms[column];
      }
    }
  }
  return result;
}

struct Semantics {
  std::span<const Tensor> operands;
  DType dtype;
  const Numbers& shape;
  std::span<const std::int64_t> symbols;

  Computed operator()(const Outside&) const { throw std::logic_error("an outside has no meaning"); }
  Computed operator()(ProductAmax) const { throw std::logic_error("an amax needs its product"); }
  Computed operator()(Constant constant) const { return {{{}, {constant.value}}}; }
  Computed operator()(Reshape) const { return {{shape, operands[0].elements}}; }
  Computed operator()(Broadcast) const { return {stretch(operands[0], shape)}; }
  Computed operator()(Copy) const { return {operands[0]}; }
  Computed operator()(Abs) const { return {magnitudes(operands[0])}; }
  Computed operator()(Max) const { return {{{}, {largest(operands[0], -kInfinity)}}}; }
  Computed operator()(Product) const { return {multiply(operands[0], operands[1], shape)}; }

  Computed operator()(const Transpose& transpose) const {
    const Numbers strides = row_major_strides(operands[0].shape);
    return {gather(operands[0], shape, [&](int axis, std::int64_t index) {
      return index * strides[transpose.axes[axis]];
    })};
  }

  Computed operator()(const Slice& slice) const {
    const Numbers strides = row_major_strides(operands[0].shape);
    const std::int64_t start = slice.start.evaluate(symbols);
    return {gather(operands[0], shape, [&](int axis, std::int64_t index) {
      return (axis == slice.axis ? start + index * slice.step : index) * strides[axis];
    })};
  }

  Computed operator()(Cast) const {
    return {map(operands[0], [&](double element) { return round_to(dtype, element); })};
  }

  Computed operator()(Arithmetic arithmetic) const {
    const auto apply = [&](double left, double right) {
      if (arithmetic.kind == Arithmetic::add) return left + right;
      return arithmetic.kind == Arithmetic::multiply ? left * right : left / right;
    };
    return {combine(stretch(operands[0], shape), stretch(operands[1], shape), apply)};
  }

  Computed operator()(Clamp clamp) const {
    // std::max and std::min return their first argument if it is NaN, so NaN passes through.
    return {map(operands[0], [&](double element) {
      return std::min(std::max(element, clamp.low), clamp.high);
    })};
  }

  Computed operator()(MarkInfinities) const {
    return {combine(operands[0], operands[1], [](double element, double source) {
      return std::isinf(source) ? kNan : element;
    })};
  }

  Computed operator()(Activate activate) const {
    return {map(operands[0], [&](double element) { return activated(activate.kind, element); })};
  }

  Computed operator()(const Dequantize& dequantize) const {
    Tensor result = operands[0];
    for (std::size_t index = 0; index < dequantize.runs.size(); ++index) {
      result = scaled(result, operands[index + 1], dequantize.runs[index]);
    }
    return {result};
  }

  Computed operator()(const ScaledProduct& product) const {
    Tensor result = multiply(real_values(operands[0], operands[1], product.a_granularity),
                             real_values(operands[2], operands[3], product.b_granularity), shape);
    for (const Tensor& addend : operands.subspan(4, product.has_bias + product.has_residual)) {
      result = combine(std::move(result), stretch(addend, shape), std::plus());
    }
    if (const std::optional<Activation> kind = product.activation) {
      result = map(std::move(result), [&](double element) { return activated(*kind, element); });
    }
    const double amax = largest(magnitudes(result), 0);
    if (!product.has_out_scale) return {result, amax};
    const double out_scale = operands.back().elements[0];
    const auto quantize = [&](double element) {
      if (std::isinf(element) && !product.saturates_infinities) return kNan;
      return saturate_to(dtype, element / out_scale);
    };
    return {map(std::move(result), quantize), amax};
  }
};

}  // namespace

double round_to(DType dtype, double value) {
  if (!is_fp8(dtype)) return value;
  const bool is_e4m3 = dtype == DType::e4m3;
  // At half its size, a value near the end of the range rounds as if the range went on.
  const double unbounded = 2 * saturate_to(dtype, value / 2);
  if (std::abs(unbounded) > (is_e4m3 ? kLargest<E4M3> : kLargest<E5M2>)) {
    return is_e4m3 ? kNan : std::copysign(kInfinity, value);
  }
  return saturate_to(dtype, value);
}

Computed compute(const Operation& operation, std::span<const Tensor> operands, DType dtype,
                 const Numbers& shape, std::span<const std::int64_t> symbols) {
  return std::visit(Semantics{operands, dtype, shape, symbols}, operation);
}

}  // namespace octavo::graph
