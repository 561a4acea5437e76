// Copies each operand whose layout isn't the one that the kernel, or an `Outside`, expects.
#include <unordered_map>
#include <utility>

#include "graph/passes/passes.h"
#include "graph/rewriter.h"

namespace octavo::graph {
namespace {

Value align_rows(Rewriter& rewriter, Value value) {
  const Type& type = rewriter.graph().type_of(value);
  if (has_aligned_rows(type)) return value;
  return rewriter.copy(value, with_aligned_rows(type.dtype, type.shape).strides);
}

/// Copies b's transpose, so that `share_repeats` can merge it with an equal copy made for an a.
Value align_columns(Rewriter& rewriter, Value value) {
  if (has_aligned_rows(with_last_axes_swapped(rewriter.type_of(value)))) return value;
  return rewriter.transpose(align_rows(rewriter, rewriter.transpose(value)));
}

/// Copies into the expected strides. A copy can't repeat elements, so a stride of 0 takes a
/// broadcast after it.
Value copy_as(Rewriter& rewriter, Value value, const Type& expected) {
  bool repeats = false;
  for (int axis = 0; axis < expected.rank(); ++axis) {
    if (expected.strides[axis] != 0 || expected.shape[axis] == 1) continue;
    value = rewriter.slice(value, axis, 0, 1);
    repeats = true;
  }
  value = rewriter.copy(value, expected.strides);
  return repeats ? rewriter.broadcast(value, expected.shape) : value;
}

class LayoutNormalizer {
 public:
  explicit LayoutNormalizer(Rewriter& rewriter) : rewriter_(rewriter), before_(rewriter.before()) {}

  std::optional<Value> visit(Value old) {
    const Node& node = before_[old];
    const auto* product = node.as<ScaledProduct>();
    const auto* outside = node.as<Outside>();
    if (product == nullptr && outside == nullptr) return std::nullopt;
    std::vector<Value> operands = rewriter_.moved_operands(old);
    const std::vector<Value> given = operands;
    if (product != nullptr) {
      lay_out(*product, operands);
    } else {
      lay_out(*outside, operands);
    }
    if (operands == given) return std::nullopt;
    return rewriter_.add(node.operation, operands, node.type);
  }

 private:
  void lay_out(const ScaledProduct& product, std::vector<Value>& operands) {
    operands[0] = align_rows(rewriter_, operands[0]);
    operands[2] = align_columns(rewriter_, operands[2]);
    if (product.has_residual) {
      Value& residual = operands[product.has_bias ? 5 : 4];
      residual = align_rows(rewriter_, residual);
    }
  }

  void lay_out(const Outside& outside, std::vector<Value>& operands) {
    for (std::size_t place = 0; place < operands.size(); ++place) {
      const SharedType& expected = outside.operand_types[place];
      if (!expected || lies_like(rewriter_.graph().type_of(operands[place]), *expected)) continue;
      Value& copy = copies_.try_emplace(operands[place], operands[place]).first->second;
      if (!lies_like(rewriter_.graph().type_of(copy), *expected)) {
        copy = copy_as(rewriter_, operands[place], *expected);
      }
      operands[place] = copy;
    }
  }

  Rewriter& rewriter_;
  const Graph& before_;
  /// `Outside` nodes that read one tensor share one copy of it.
  std::unordered_map<Value, Value> copies_;
};

void normalize_layouts(Rewriter& rewriter) {
  LayoutNormalizer normalizer(rewriter);
  rewriter.apply([&](Value old) { return normalizer.visit(old); });
}

}  // namespace

constexpr GraphPass kNormalizeLayouts{
    .name = "normalize_layouts",
    .run = normalize_layouts,
    .needs = {Invariant::lowerable, Invariant::no_dead_nodes},
    .keeps = {Invariant::lowerable, Invariant::no_dead_nodes},
    .restores = {Invariant::true_strides, Invariant::kernel_layouts},
};

}  // namespace octavo::graph
