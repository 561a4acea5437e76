// Drops what no `Outside` depends on. Other passes leave the nodes that they replace to this one.
#include "graph/passes/passes.h"
#include "graph/rewriter.h"

namespace octavo::graph {
namespace {

void drop_dead_nodes(Rewriter& rewriter) {
  const std::vector<bool> live = find_live_nodes(rewriter.before());
  rewriter.apply([&](Value old) -> std::optional<Value> {
    if (live[old]) return std::nullopt;
    return Rewriter::kDropped;
  });
}

}  // namespace

constexpr Pass kDropDeadNodes{
    .name = "drop_dead_nodes",
    .run = drop_dead_nodes,
    .keeps = {Invariant::true_strides, Invariant::kernel_layouts, Invariant::lowerable},
    .restores = {Invariant::no_dead_nodes},
};

}  // namespace octavo::graph
