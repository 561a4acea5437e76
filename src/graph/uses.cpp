#include "graph/uses.h"

namespace octavo::graph {
namespace {

bool hands_elements_on(const Graph& graph, Value value) {
  const Node& node = graph[value];
  if (node.as<Reshape>() != nullptr || node.as<Copy>() != nullptr) return true;
  return node.as<Cast>() != nullptr && !is_fp8(graph.type_of(value).dtype) &&
         !is_fp8(graph.type_of(node.operands[0]).dtype);
}

}  // namespace

Uses::Uses(const Graph& graph) : sources_(graph.size()), counts_(graph.size()) {
  for (Value value = 0; value < graph.size(); ++value) {
    sources_[value] = hands_elements_on(graph, value) ? source(graph[value].operands[0]) : value;
  }
  for (Value value = graph.size() - 1; value >= 0; --value) {
    const int uses = source(value) == value ? 1 : count(value);
    for (const Value operand : graph[value].operands) counts_[operand] += uses;
  }
}

}  // namespace octavo::graph
