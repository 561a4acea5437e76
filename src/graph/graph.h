// The rewriter's IR: the parts of a tensor program that surround its matrix products.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "graph/operands.h"
#include "graph/operations.h"
#include "graph/shared_type.h"

namespace octavo::graph {

inline constexpr int kNoOrigin = -1;

struct Node {
  Operation operation;
  Operands operands;
  /// Only an `Outside` may lack a type: its result is no tensor, or has an unsupported dtype.
  SharedType type;
  /// The front end's number for the node that this one came from.
  int origin = kNoOrigin;

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&operation);
  }
  bool operator==(const Node&) const = default;
};

/// Nodes in topological order. The graph's only results are what `Outside` nodes read.
class Graph {
 public:
  /// Appends a node. It checks nothing: that is the verifier's job.
  Value add(const Node& node);
  /// Empties the graph, but keeps the nodes' memory for reuse. Freeing it for each pass would
  /// scatter the nodes of a large graph over the heap.
  void clear() { size_ = 0; }
  void reserve(int nodes) { nodes_.reserve(nodes); }

  std::span<const Node> nodes() const { return std::span(nodes_).first(size_); }
  const Node& operator[](Value value) const { return nodes_[value]; }
  /// Throws if the value has no type.
  const Type& type_of(Value value) const;
  int size() const { return size_; }
  bool operator==(const Graph& other) const { return std::ranges::equal(nodes(), other.nodes()); }

 private:
  std::vector<Node> nodes_;
  int size_ = 0;
  std::unordered_set<SharedType, SharedType::Hash> types_;
};

bool is_view(const Operation& operation);

/// The strides that a view of `operand` with that shape really has. Empty for a reshape that can't
/// be a view.
std::optional<Lengths> strides_of_view(const Operation& view, const Type& operand,
                                       const Lengths& shape);

/// An activation's name, such as "gelu_tanh".
std::string text(Activation activation);
/// One node as text, such as "%7 = transpose(%6) axes=[1, 0] : e4m3[s0, 4096]{1, s0}".
std::string dump(const Graph& graph, Value value);
/// The graph as text, with a line for each node.
std::string dump(const Graph& graph);

}  // namespace octavo::graph
