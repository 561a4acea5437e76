#include "graph/invariants.h"

#include <algorithm>
#include <string>
#include <vector>

namespace octavo::graph {
namespace {

/// What is wrong with a node. Empty if nothing is.
using Fault = std::string;

Fault find_false_strides(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (const auto* outside = node.as<Outside>()) {
    for (std::size_t place = 0; place < node.operands.size(); ++place) {
      const Value operand = node.operands[place];
      const SharedType& expected = outside->operand_types[place];
      if (expected && !lies_like(graph.type_of(operand), *expected)) {
        return "it expects the strides of " + text(*expected) + ", but gets " +
               dump(graph, operand);
      }
    }
    return {};
  }
  const Type& type = graph.type_of(value);
  if (!is_view(node.operation)) return overlaps_itself(type) ? "its elements overlap" : "";

  const Value operand = node.operands[0];
  std::optional<Lengths> strides =
      strides_of_view(node.operation, graph.type_of(operand), type.shape);
  if (!strides) return "no view of " + dump(graph, operand) + " has that shape; copy it first";
  const Type real{type.dtype, type.shape, *std::move(strides)};
  if (lies_like(type, real)) return {};
  return "its strides are stale: this view of " + dump(graph, operand) + " is " + text(real);
}

Fault find_unsuitable_layout(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (node.as<ScaledProduct>() == nullptr) return {};
  const Value a = node.operands[0];
  const Value b = node.operands[2];
  if (!has_aligned_rows(graph.type_of(a))) {
    return "the kernel reads a as rows aligned to 16 bytes, but a is " + dump(graph, a);
  }
  if (!has_aligned_rows(with_last_axes_swapped(graph.type_of(b)))) {
    return "the kernel reads b as columns aligned to 16 bytes, but b is " + dump(graph, b);
  }
  const Type& type = graph.type_of(value);
  const Type written = layout_of_product(type.dtype, type.shape);
  return lies_like(type, written) ? "" : "the kernel writes its result as " + text(written);
}

Fault find_dequantize(const Graph& graph, Value value) {
  return graph[value].as<Dequantize>() != nullptr ? "no front end can run a dequantize" : "";
}

}  // namespace

VerifierError::VerifierError(std::string_view culprit, const Graph& graph, Value value,
                             std::string_view fault)
    : std::logic_error(std::string(culprit) + ", the verifier refuses " + dump(graph, value) +
                       "\n  " + std::string(fault)) {}

// Checks all invariants in one walk, since a large graph doesn't fit in the cache.
void verify(const Graph& graph, Invariants invariants, std::string_view culprit) {
  // Without cycles, a graph in which each node is read or is an `Outside` has no dead one.
  std::vector<bool> is_needed(graph.size());
  for (Value value = 0; value < graph.size(); ++value) {
    verify_form(graph, value, culprit);
    const auto check = [&](Invariant invariant, const auto& find_fault) {
      if (!invariants.has(invariant)) return;
      const Fault fault = find_fault(graph, value);
      if (!fault.empty()) throw VerifierError(culprit, graph, value, fault);
    };
    check(Invariant::lowerable, find_dequantize);
    check(Invariant::true_strides, find_false_strides);
    check(Invariant::kernel_layouts, find_unsuitable_layout);
    is_needed[value] = graph[value].as<Outside>() != nullptr;
    for (const Value operand : graph[value].operands) is_needed[operand] = true;
  }
  if (!invariants.has(Invariant::no_dead_nodes)) return;
  const auto dead = std::find(is_needed.begin(), is_needed.end(), false);
  if (dead != is_needed.end()) {
    throw VerifierError(culprit, graph, static_cast<Value>(dead - is_needed.begin()),
                        "nothing outside depends on it");
  }
}

}  // namespace octavo::graph
