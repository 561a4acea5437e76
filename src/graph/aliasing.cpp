#include "graph/aliasing.h"

namespace octavo::graph {

Aliasing::Aliasing(const Graph& graph)
    : graph_(graph), owners_(graph.size()), is_seen_outside_(graph.size()) {
  for (Value value = 0; value < graph.size(); ++value) {
    const Node& node = graph[value];
    owners_[value] = is_view(node.operation) ? owners_[node.operands[0]] : value;
    if (node.as<Outside>() == nullptr) continue;
    is_seen_outside_[value] = true;
    for (const Value operand : node.operands) is_seen_outside_[owners_[operand]] = true;
  }
}

Value Aliasing::owner(Value value) {
  while (owners_[value] != value) {
    owners_[value] = owners_[owners_[value]];
    value = owners_[value];
  }
  return value;
}

bool Aliasing::lies_outside(Value value) { return graph_[owner(value)].as<Outside>() != nullptr; }

bool Aliasing::try_to_share(Value value, Value other) {
  const Value giver = owner(value);
  const Value keeper = owner(other);
  if (giver == keeper) return true;
  if (is_seen_outside_[giver]) {
    if (is_seen_outside_[keeper]) return false;
    is_seen_outside_[keeper] = true;
  }
  owners_[giver] = keeper;
  return true;
}

}  // namespace octavo::graph
