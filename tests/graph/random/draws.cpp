#include "graph/random/draws.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

namespace octavo::graph {
namespace {

std::vector<int> in_order(std::size_t count) {
  std::vector<int> axes(count);
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

/// `order` starts with the outermost axis.
Type in_memory_order(const std::vector<int>& order, DType dtype, const Lengths& shape,
                     bool aligned) {
  Lengths stored;
  for (const int axis : order) stored.push_back(shape[axis]);
  const Type memory = aligned ? with_aligned_rows(dtype, stored) : contiguous(dtype, stored);
  Type type{dtype, shape, shape};
  for (int place = 0; place < type.rank(); ++place) {
    type.strides[order[place]] = memory.strides[place];
  }
  return type;
}

}  // namespace

Draws::Draws(Graph& graph, std::uint64_t seed)
    : build_(graph), random_(seed), has_nonfinite_inputs_(chance(15)) {}

std::vector<int> Draws::permutation(int count) {
  std::vector<int> axes = in_order(count);
  for (int left = count; left > 1; --left) std::swap(axes[left - 1], axes[between(0, left - 1)]);
  return axes;
}

DType Draws::wide_dtype() {
  return pick({DType::bfloat16, DType::bfloat16, DType::float32, DType::float16});
}

std::string Draws::name(const std::string& stem) {
  return stem + std::to_string(build_.graph().size());
}

Type Draws::random_layout(DType dtype, const Lengths& shape) {
  const int rank = static_cast<int>(shape.size());
  const std::vector<int> order = chance(30) ? in_order(rank) : permutation(rank);
  Type type = in_memory_order(order, dtype, shape, chance(30));
  if (chance(5)) {
    for (Length& stride : type.strides) stride = stride * 2;
  }
  if (rank > 0 && chance(4)) type.strides[between(0, rank - 1)] = 0;
  return type;
}

Type Draws::laid_out_like(Value model, DType dtype, const Lengths& shape) {
  const Type type = build_.type_of(model);
  if (type.shape != shape || chance(20)) return contiguous(dtype, shape);
  std::vector<int> order = in_order(shape.size());
  constexpr std::array<std::int64_t, 1> kTypicalTokens{64};
  std::ranges::sort(order, {}, [&](int axis) {
    return std::pair(-type.strides[axis].evaluate(kTypicalTokens), axis);
  });
  return in_memory_order(order, dtype, shape, false);
}

Value Draws::input(DType dtype, const Lengths& shape) {
  const std::string mark = has_nonfinite_inputs_ && chance(25) ? "!" : "";
  return build_.input(name("input") + mark, random_layout(dtype, shape));
}

Value Draws::scale(const Lengths& shape) {
  const DType dtype = chance(75) ? DType::float32 : wide_dtype();
  if (shape.empty() && chance(35)) {
    return build_.constant(pick({0.956, 0.5, 1.0, 3.0, -1.5, 0.004}), dtype);
  }
  if (shape.empty() && !offered_scales_.empty() && chance(20)) return pick(offered_scales_);
  if (chance(8)) {
    const Value first = scale(shape);
    return arithmetic(Arithmetic::multiply, first, scale({}));
  }
  const std::string mark = has_nonfinite_inputs_ && chance(5) ? "!" : "";
  const bool is_narrow = chance(3);
  const Type type = random_layout(is_narrow ? DType::e4m3 : dtype, shape);
  Value entries = build_.input(name("scale") + mark, type);
  if (is_narrow) entries = cast(entries, dtype);
  return shape.empty() ? offer_scale(entries) : entries;
}

Value Draws::repeat(Value value, int depth) {
  const Node node = build_.graph()[value];
  if (depth == 0 || node.as<Outside>() != nullptr || node.as<Product>() != nullptr) return value;
  std::vector<Value> operands = node.operands;
  for (Value& operand : operands) operand = repeat(operand, depth - 1);
  return build_.add(node.operation, operands, node.type);
}

Value Draws::read_outside(Value value) {
  const Type type = random_layout(build_.dtype_of(value), build_.shape_of(value));
  return build_.outside(name("reader"), {value}, type);
}

Value Draws::elementwise(Operation operation, Operands operands) {
  const Value first = operands[0];
  const Type type = laid_out_like(first, build_.dtype_of(first), build_.shape_of(first));
  return build_.add(std::move(operation), std::move(operands), type);
}

Value Draws::cast(Value operand, DType dtype) {
  return build_.add(Cast{}, {operand}, laid_out_like(operand, dtype, build_.shape_of(operand)));
}

Value Draws::arithmetic(Arithmetic::Kind kind, Value left, Value right) {
  const Lengths shape =
      broadcast_shapes(build_.shape_of(left), build_.shape_of(right)).value_or(Lengths{});
  const bool promotes = build_.dtype_of(left) != build_.dtype_of(right) &&
                        build_.shape_of(left).empty() == build_.shape_of(right).empty();
  const Type type = laid_out_like(left, promotes ? DType::float32 : build_.dtype_of(left), shape);
  if (kind != Arithmetic::divide && chance(30)) std::swap(left, right);
  return build_.add(Arithmetic{kind}, {left, right}, type);
}

}  // namespace octavo::graph
