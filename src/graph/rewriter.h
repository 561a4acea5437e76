// How a pass changes a graph: it reads the old one, and builds a new one node by node.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "graph/builder.h"

namespace octavo::graph {

/// Why a product stays as it is.
struct Refusal {
  bool has_fp8_operand = false;
  std::string reason;
};

/// As a `Builder`, it adds to the new graph. A value called `old` belongs to the old graph.
///
/// Most runs of a pass change nothing. So the new graph is copy-on-write: the old one stands in for
/// it until the two differ.
class Rewriter final : public Builder {
 public:
  /// Gives the new value that takes an old one's place, or nothing to keep the node. It may add
  /// nodes either way.
  using Rule = std::function<std::optional<Value>(Value old)>;
  /// What a rule returns to drop a node, which no kept node may read.
  static constexpr Value kDropped = -1;

  Rewriter(const Graph& before, Graph& after);

  const Graph& before() const { return before_; }
  const Graph& graph() const override { return has_diverged_ ? after_ : before_; }
  Value add(Operation operation, Operands operands, SharedType type) override;

  /// Asks `rule` about each node in turn. A kept view gets the strides that now follow from its
  /// operand's.
  void apply(const Rule& rule);
  /// Visits the nodes in `order`, which has every old value, each after its operands.
  void apply(const Rule& rule, std::span<const Value> order);
  /// Whether a rule replaced any node. If not, keep the old graph and discard the new one.
  bool changed() const { return changed_; }

  /// The new value that replaces an old one, which must have been visited.
  Value moved(Value old) const { return moved_[old]; }
  std::vector<Value> moved_operands(Value old) const;
  /// Reshapes or casts `value`, unless it has that shape or dtype already.
  Value as_shape(Value value, const Lengths& shape);
  Value as_dtype(Value value, DType dtype);

  /// The new node that computes an old product, perhaps with more fused into it.
  Value successor(Value old_product) const;
  void set_successor(Value old_product, Value product) { successors_[old_product] = product; }

  void refuse(Value old_product, Refusal refusal) { refusals_[old_product] = std::move(refusal); }
  const Refusal* refusal(Value old_product) const;

 private:
  void visit(const Rule& rule, Value old);
  Value keep(Value old);
  void diverge();

  const Graph& before_;
  Graph& after_;
  std::vector<Value> moved_;
  std::vector<std::optional<Value>> successors_;
  std::unordered_map<Value, Refusal> refusals_;
  int shared_nodes_ = 0;  ///< how many nodes the two graphs share at their start
  bool has_diverged_ = false;
  bool changed_ = false;
};

}  // namespace octavo::graph
