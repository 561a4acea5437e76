// Which values may come to share their memory.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace octavo::graph {

/// What an `Outside` reads may be a result that its caller goes on to write to. So two tensors that
/// are both seen outside must stay apart, however equal they are.
class Aliasing {
 public:
  explicit Aliasing(const Graph& graph);

  /// Whether `value` is the result of an `Outside`, or a view of one.
  bool lies_outside(Value value);
  /// Lets `value` give up its memory for that of `other`, unless that could be noticed.
  bool try_to_share(Value value, Value other);

 private:
  Value owner(Value value);

  const Graph& graph_;
  std::vector<Value> owners_;  ///< a step towards the node that has the memory
  std::vector<bool> is_seen_outside_;
};

}  // namespace octavo::graph
