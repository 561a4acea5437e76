// Dead code elimination: drops what no `Outside` depends on. Other passes leave the nodes that they
// replace to this one.
#include "graph/passes/passes.h"
#include "graph/rewriter.h"

namespace octavo::graph {
namespace {

/// For each value, whether it is an `Outside`, or one depends on it.
std::vector<bool> find_live_nodes(const Graph& graph) {
  std::vector<bool> live(graph.size());
  for (Value value = graph.size() - 1; value >= 0; --value) {
    if (graph[value].as<Outside>() != nullptr) live[value] = true;
    if (!live[value]) continue;
    for (const Value operand : graph[value].operands) live[operand] = true;
  }
  return live;
}

void drop_dead_nodes(Rewriter& rewriter) {
  const std::vector<bool> live = find_live_nodes(rewriter.before());
  rewriter.apply([&](Value old) -> std::optional<Value> {
    if (live[old]) return std::nullopt;
    return Rewriter::kDropped;
  });
}

}  // namespace

constexpr GraphPass kDropDeadNodes{
    .name = "drop_dead_nodes",
    .run = drop_dead_nodes,
    .keeps = {Invariant::true_strides, Invariant::kernel_layouts, Invariant::lowerable},
    .restores = {Invariant::no_dead_nodes},
};

}  // namespace octavo::graph
