// Use counts that look through the nodes that only forward a value's elements.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace octavo::graph {

/// Reshapes, copies and casts between the wider dtypes forward their elements, in row-major order.
class Uses {
 public:
  explicit Uses(const Graph& graph);

  /// The node that computed the elements of `value`.
  Value source(Value value) const { return sources_[value]; }
  /// How many operands of other nodes are `value`, or are forwarded from it. Dead nodes count.
  int count(Value value) const { return counts_[value]; }
  /// Whether the node that reads `value` is the only reader of its source.
  bool is_sole(Value value) const { return count(source(value)) == 1; }

 private:
  std::vector<Value> sources_;
  std::vector<int> counts_;
};

}  // namespace octavo::graph
