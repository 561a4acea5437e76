// Merges consecutive views of one kind, and drops the views and copies that change nothing.
#include <algorithm>
#include <utility>

#include "graph/aliasing.h"
#include "graph/passes/passes.h"
#include "graph/rewriter.h"

namespace octavo::graph {
namespace {

/// Whether a transpose moves only axes of length 1, as those of `einsum` often do.
bool keeps_order(std::vector<int> axes, const Lengths& shape) {
  std::erase_if(axes, [&](int axis) { return shape[axis] == 1; });
  return std::ranges::is_sorted(axes);
}

class ViewCanceller {
 public:
  explicit ViewCanceller(Rewriter& rewriter)
      : rewriter_(rewriter), before_(rewriter.before()), aliasing_(before_) {}

  std::optional<Value> simplify(Value old) {
    const Node& node = before_[old];
    if (node.operands.size() != 1 || node.as<Outside>() != nullptr) return std::nullopt;
    const Value operand = rewriter_.moved(node.operands[0]);
    const Lengths& shape = before_.type_of(old).shape;
    if (const auto* transpose = node.as<Transpose>()) return simplify(*transpose, operand, shape);
    if (const auto* slice = node.as<Slice>()) return simplify(*slice, operand, shape);
    if (node.as<Broadcast>() != nullptr) return simplify_broadcast(operand, shape);
    if (node.as<Reshape>() != nullptr) return simplify_reshape(operand, shape);
    if (node.as<Copy>() != nullptr || node.as<Cast>() != nullptr) return simplify_copy(old);
    return std::nullopt;
  }

 private:
  const Node& node_of(Value value) const { return rewriter_.graph()[value]; }
  const Type& type_of(Value value) const { return rewriter_.graph().type_of(value); }

  Value reshape(Value operand, const Lengths& shape) {
    const std::optional<Value> simpler = simplify_reshape(operand, shape);
    return simpler ? *simpler : rewriter_.reshape(operand, shape);
  }

  Value broadcast(Value operand, const Lengths& shape) {
    if (element_count(type_of(operand).shape) == element_count(shape)) {
      return reshape(operand, shape);
    }
    return rewriter_.broadcast(operand, shape);
  }

  std::optional<Value> simplify_reshape(Value operand, const Lengths& shape) {
    if (type_of(operand).shape == shape) return operand;
    if (node_of(operand).as<Reshape>() == nullptr) return std::nullopt;
    const Value source = node_of(operand).operands[0];
    if (!strides_of_view(type_of(source), shape)) return std::nullopt;
    return rewriter_.as_shape(source, shape);
  }

  std::optional<Value> simplify_broadcast(Value operand, const Lengths& shape) {
    if (node_of(operand).as<Broadcast>() != nullptr) {
      return broadcast(node_of(operand).operands[0], shape);
    }
    if (element_count(type_of(operand).shape) != element_count(shape)) return std::nullopt;
    return reshape(operand, shape);
  }

  std::optional<Value> simplify(const Transpose& transpose, Value operand, const Lengths& shape) {
    std::vector<int> axes = transpose.axes;
    Value source = operand;
    if (const auto* inner = node_of(operand).as<Transpose>()) {
      for (int& axis : axes) axis = inner->axes[axis];
      source = node_of(operand).operands[0];
    }
    if (keeps_order(axes, type_of(source).shape)) return reshape(source, shape);
    if (source == operand) return std::nullopt;
    return rewriter_.transpose(source, std::move(axes));
  }

  std::optional<Value> simplify(const Slice& slice, Value operand, const Lengths& shape) {
    if (slice.start == 0 && slice.step == 1 && type_of(operand).shape == shape) return operand;
    if (node_of(operand).as<Broadcast>() == nullptr) return std::nullopt;
    const Value source = node_of(operand).operands[0];
    const int axis = slice.axis - (type_of(operand).rank() - type_of(source).rank());
    if (axis >= 0 && type_of(source).shape[axis] != 1) return std::nullopt;
    return broadcast(source, shape);
  }

  /// Drops a copy that changes nothing. A copy of an `Outside`'s result stays, since it may be
  /// there to survive a write to its source.
  std::optional<Value> simplify_copy(Value old) {
    const Value old_operand = before_[old].operands[0];
    const Value operand = rewriter_.moved(old_operand);
    if (lies_like(type_of(operand), before_.type_of(old)) && !aliasing_.lies_outside(old_operand) &&
        aliasing_.try_to_share(old, old_operand)) {
      return operand;
    }
    return std::nullopt;
  }

  Rewriter& rewriter_;
  const Graph& before_;
  Aliasing aliasing_;
};

void cancel_views(Rewriter& rewriter) {
  ViewCanceller canceller(rewriter);
  rewriter.apply([&](Value old) { return canceller.simplify(old); });
}

}  // namespace

constexpr GraphPass kCancelViews{
    .name = "cancel_views",
    .run = cancel_views,
    .needs = {Invariant::true_strides, Invariant::kernel_layouts},
    .keeps = {Invariant::true_strides, Invariant::kernel_layouts, Invariant::lowerable},
};

}  // namespace octavo::graph
