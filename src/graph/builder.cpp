#include "graph/builder.h"

#include <numeric>
#include <stdexcept>
#include <utility>

namespace octavo::graph {
namespace {

DType promoted(const Type& left, const Type& right) {
  if ((left.rank() == 0) != (right.rank() == 0)) return left.rank() == 0 ? right.dtype : left.dtype;
  return left.dtype == right.dtype ? left.dtype : DType::float32;
}

Lengths shape_of_product(const Type& a, const Type& b) {
  Lengths shape = a.shape;
  shape.back() = b.shape.back();
  return shape;
}

}  // namespace

Value Builder::add(Operation operation, Operands operands, SharedType type) {
  return graph_.add({std::move(operation), std::move(operands), std::move(type), origin_});
}

Value Builder::input(std::string name, Type type) {
  return outside(std::move(name), {}, std::move(type));
}

Value Builder::outside(std::string name, Operands operands, SharedType type) {
  return add(Outside{std::move(name), {}}, std::move(operands), std::move(type));
}

Value Builder::constant(double value, DType dtype) {
  return add(Constant{value}, {}, contiguous(dtype, {}));
}

Value Builder::view(Operation operation, Value operand, const Lengths& shape) {
  Type type = contiguous(dtype_of(operand), shape);
  if (auto strides = strides_of_view(operation, graph().type_of(operand), type.shape)) {
    type.strides = *std::move(strides);
  } else {
    operand = copy(operand);
  }
  return add(std::move(operation), {operand}, std::move(type));
}

Value Builder::transpose(Value operand, std::vector<int> axes) {
  Lengths shape;
  shape.reserve(axes.size());
  for (const int axis : axes) shape.push_back(graph().type_of(operand).shape.at(axis));
  return view(Transpose{std::move(axes)}, operand, shape);
}

Value Builder::transpose(Value operand) {
  std::vector<int> axes(graph().type_of(operand).rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::swap(axes.at(axes.size() - 2), axes.back());
  return transpose(operand, std::move(axes));
}

Value Builder::reshape(Value operand, const Lengths& shape) {
  return view(Reshape{}, operand, shape);
}

Value Builder::slice(Value operand, int axis, Length start, Length length, std::int64_t step) {
  Lengths shape = shape_of(operand);
  shape.at(axis) = std::move(length);
  return view(Slice{axis, std::move(start), step}, operand, shape);
}

Value Builder::broadcast(Value operand, const Lengths& shape) {
  return view(Broadcast{}, operand, shape);
}

Value Builder::copy(Value operand) { return add(Copy{}, {operand}, row_major_like(operand)); }

Value Builder::copy(Value operand, Lengths strides) {
  return add(Copy{}, {operand}, Type{dtype_of(operand), shape_of(operand), std::move(strides)});
}

Value Builder::cast(Value operand, DType dtype) {
  return add(Cast{}, {operand}, contiguous(dtype, shape_of(operand)));
}

Value Builder::arithmetic(Arithmetic::Kind kind, Value left, Value right,
                          std::optional<DType> dtype) {
  const Type& first = graph().type_of(left);
  const Type& second = graph().type_of(right);
  const std::optional<Lengths> shape = broadcast_shapes(first.shape, second.shape);
  if (!shape) throw std::logic_error(text(first) + " doesn't broadcast with " + text(second));
  return add(Arithmetic{kind}, {left, right},
             contiguous(dtype.value_or(promoted(first, second)), *shape));
}

Value Builder::clamp(Value operand, double low, double high) {
  return add(Clamp{low, high}, {operand}, row_major_like(operand));
}

Value Builder::mark_infinities(Value operand, Value source) {
  return add(MarkInfinities{}, {operand, source}, row_major_like(operand));
}

Value Builder::activate(Value operand, Activation kind) {
  return add(Activate{kind}, {operand}, row_major_like(operand));
}

Value Builder::abs(Value operand) { return add(Abs{}, {operand}, row_major_like(operand)); }

Value Builder::max(Value operand) {
  return add(Max{}, {operand}, contiguous(dtype_of(operand), {}));
}

Value Builder::product(Value a, Value b) {
  const Lengths shape = shape_of_product(graph().type_of(a), graph().type_of(b));
  return add(Product{}, {a, b}, contiguous(dtype_of(a), shape));
}

Value Builder::dequantize(Value codes, const std::vector<Value>& scales,
                          std::vector<std::vector<std::int64_t>> runs, DType dtype) {
  std::vector<Value> operands = scales;
  operands.insert(operands.begin(), codes);
  return add(Dequantize{std::move(runs)}, operands, contiguous(dtype, shape_of(codes)));
}

Value Builder::scaled_product(const ScaledProduct& product, Operands operands, DType dtype) {
  const Lengths shape =
      shape_of_product(graph().type_of(operands[0]), graph().type_of(operands[2]));
  return add(product, std::move(operands), layout_of_product(dtype, shape));
}

Value Builder::product_amax(Value product) {
  return add(ProductAmax{}, {product}, contiguous(DType::float32, {}));
}

}  // namespace octavo::graph
