#include "graph/graph.h"

#include <stdexcept>

namespace octavo::graph {

Value Graph::add(const Node& node) {
  if (size_ == std::ssize(nodes_)) {
    nodes_.push_back(node);
  } else {
    nodes_[size_] = node;
  }
  Node& added = nodes_[size_];
  added.type = *types_.insert(added.type).first;
  auto* outside = std::get_if<Outside>(&added.operation);
  if (outside != nullptr && outside->operand_types.empty()) {
    for (const Value operand : added.operands) {
      const bool exists = operand >= 0 && operand < size_;
      outside->operand_types.push_back(exists ? nodes_[operand].type : SharedType());
    }
  }
  return size_++;
}

const Type& Graph::type_of(Value value) const {
  const SharedType& type = nodes_[value].type;
  if (!type) throw std::logic_error("a type was wanted of " + dump(*this, value));
  return *type;
}

bool is_view(const Operation& operation) {
  return std::holds_alternative<Transpose>(operation) ||
         std::holds_alternative<Reshape>(operation) || std::holds_alternative<Slice>(operation) ||
         std::holds_alternative<Broadcast>(operation);
}

std::optional<Lengths> strides_of_view(const Operation& view, const Type& operand,
                                       const Lengths& shape) {
  if (std::holds_alternative<Reshape>(view)) return strides_of_view(operand, shape);
  Lengths strides(shape.size());
  if (const auto* transpose = std::get_if<Transpose>(&view)) {
    for (int axis = 0; axis < operand.rank(); ++axis) {
      strides[axis] = operand.strides[transpose->axes[axis]];
    }
  } else if (const auto* slice = std::get_if<Slice>(&view)) {
    strides = operand.strides;
    strides[slice->axis] = strides[slice->axis] * slice->step;
  } else {
    const int added = static_cast<int>(shape.size()) - operand.rank();
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (operand.shape[axis] == shape[added + axis]) strides[added + axis] = operand.strides[axis];
    }
  }
  return strides;
}

}  // namespace octavo::graph
