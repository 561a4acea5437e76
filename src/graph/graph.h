// The regions of a tensor program that lie around its products.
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
  /// Only an `Outside` may lack one: its result is no tensor, or of another dtype.
  SharedType type;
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
  Value add(const Node& node);
  /// Later nodes take over the memory of these. Freeing it for each pass would scatter the nodes of
  /// a large graph over the heap.
  void clear() { size_ = 0; }
  void reserve(int nodes) { nodes_.reserve(nodes); }

  std::span<const Node> nodes() const { return std::span(nodes_).first(size_); }
  const Node& operator[](Value value) const { return nodes_[value]; }
  /// Of a value that has one.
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

/// Such as "gelu_tanh".
std::string text(Activation activation);
/// Such as "%7 = transpose(%6) axes=[1, 0] : e4m3[s0, 4096]{1, s0}".
std::string dump(const Graph& graph, Value value);
/// A line for each node.
std::string dump(const Graph& graph);

}  // namespace octavo::graph
