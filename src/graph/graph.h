// The regions of a tensor program that lie around its products.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "graph/operations.h"

namespace octavo::graph {

/// A node's result, by the node's place in its graph.
using Value = int;

inline constexpr int kNoOrigin = -1;

struct Node {
  Operation operation;
  std::vector<Value> operands;
  /// Only an `Outside` may lack one: its result is no tensor, or of another dtype.
  std::optional<Type> type;
  /// The front end's number for the node that this one is, or was made for.
  int origin = kNoOrigin;

  template <typename Kind>
  const Kind* as() const {
    return std::get_if<Kind>(&operation);
  }
  bool operator==(const Node&) const = default;
};

/// Each node comes after its operands. What `Outside` nodes read is all that counts as a result.
class Graph {
 public:
  /// Checks nothing: that is the verifier's job.
  Value add(Node node);
  void reserve(int nodes) { nodes_.reserve(nodes); }

  std::span<const Node> nodes() const { return nodes_; }
  const Node& operator[](Value value) const { return nodes_[value]; }
  /// Of a value that has one. As with a node, `add` may move it.
  const Type& type_of(Value value) const;
  int size() const { return static_cast<int>(nodes_.size()); }
  bool operator==(const Graph&) const = default;

 private:
  std::vector<Node> nodes_;
};

/// For each value, whether it is an `Outside`, or one depends on it.
std::vector<bool> find_live_nodes(const Graph& graph);

bool is_view(const Operation& operation);

/// The strides that a view of `operand` with that shape really has. Empty for a reshape that can't
/// be a view.
std::optional<Lengths> strides_of_view(const Operation& view, const Type& operand,
                                       const Lengths& shape);

/// Such as "gelu_tanh".
std::string text(Activation activation);
/// Such as "%7 = transpose(%6) axes=[1, 0] : e4m3[s0, 4096]{1, s0}".
std::string dump(const Graph& graph, Value value);
/// A line for each node.
std::string dump(const Graph& graph);

}  // namespace octavo::graph
