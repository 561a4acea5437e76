// Alias analysis: which values a pass may merge into one tensor.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace octavo::graph {

/// What an `Outside` reads may be a result that its caller goes on to write to. So two tensors that
/// are both seen outside must keep separate memory, even if they are equal.
class Aliasing {
 public:
  explicit Aliasing(const Graph& graph);

  /// Whether `value` is the result of an `Outside`, or a view of one.
  bool lies_outside(Value value);
  /// Makes `value` an alias of `other` and returns true, unless the front end could notice.
  bool try_to_share(Value value, Value other);

 private:
  Value owner(Value value);

  const Graph& graph_;
  std::vector<Value> owners_;  ///< union-find links towards the node that owns the memory
  std::vector<bool> is_seen_outside_;
};

}  // namespace octavo::graph
