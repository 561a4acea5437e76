// Does the arithmetic of float32 constants, and drops factors of 1.
#include "graph/aliasing.h"
#include "graph/passes/passes.h"
#include "graph/rewriter.h"

namespace octavo::graph {
namespace {

/// The value of a float32 constant, even one that was reshaped to axes of length 1.
std::optional<double> number_of(const Graph& graph, Value value) {
  if (graph[value].as<Reshape>() != nullptr) value = graph[value].operands[0];
  const auto* constant = graph[value].as<Constant>();
  if (constant == nullptr || graph.type_of(value).dtype != DType::float32) return std::nullopt;
  return constant->value;
}

template <typename Number>
Number compute(Arithmetic::Kind kind, Number left, Number right) {
  if (kind == Arithmetic::add) return left + right;
  return kind == Arithmetic::multiply ? left * right : left / right;
}

void fold_constants(Rewriter& rewriter) {
  const Graph& before = rewriter.before();
  Aliasing aliasing(before);
  rewriter.apply([&](Value old) -> std::optional<Value> {
    const auto* arithmetic = before[old].as<Arithmetic>();
    if (arithmetic == nullptr) return std::nullopt;
    const Type& type = before.type_of(old);
    const std::vector<Value>& operands = before[old].operands;
    const std::optional<double> left = number_of(rewriter.graph(), rewriter.moved(operands[0]));
    const std::optional<double> right = number_of(rewriter.graph(), rewriter.moved(operands[1]));

    if (left && right && type.dtype == DType::float32) {
      const double result = compute(arithmetic->kind, *left, *right);
      // Fold only if float32 agrees: a scale that is off by one ulp changes the codes of ties.
      if (static_cast<float>(result) == compute<float>(arithmetic->kind, *left, *right)) {
        return rewriter.as_shape(rewriter.constant(result), type.shape);
      }
    }
    const bool keeps_left = right == 1 && arithmetic->kind != Arithmetic::add;
    const bool keeps_right = left == 1 && arithmetic->kind == Arithmetic::multiply;
    if (!keeps_left && !keeps_right) return std::nullopt;
    const Value kept = operands[keeps_left ? 0 : 1];
    if (!lies_like(before.type_of(kept), type) || !aliasing.try_to_share(old, kept)) {
      return std::nullopt;
    }
    return rewriter.moved(kept);
  });
}

}  // namespace

constexpr GraphPass kFoldConstants{
    .name = "fold_constants",
    .run = fold_constants,
    .needs = {Invariant::true_strides},
    .keeps = {Invariant::true_strides, Invariant::kernel_layouts, Invariant::lowerable},
};

}  // namespace octavo::graph
