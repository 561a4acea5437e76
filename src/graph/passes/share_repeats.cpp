// Common subexpression elimination, for casts, copies for the kernel and any other node.
#include <cmath>
#include <cstddef>
#include <functional>
#include <unordered_set>

#include "graph/aliasing.h"
#include "graph/passes/passes.h"
#include "graph/rewriter.h"

namespace octavo::graph {
namespace {

class Hash {
 public:
  template <typename Number>
  void add(Number number) {
    value_ = (value_ ^ std::hash<Number>{}(number)) * 0x9E3779B97F4A7C15;
  }
  void add(const Length& length) {
    add(length.factor());
    for (const Length::Term& term : length.terms()) add(term.symbols.front());
  }
  std::size_t value() const { return value_; }

 private:
  std::size_t value_ = 1;
};

/// Hashes and compares old nodes by what they compute from their new operands.
struct Computation {
  const Rewriter& rewriter;

  std::size_t operator()(Value old) const {
    const Node& node = rewriter.before()[old];
    Hash hash;
    hash.add(node.operation.index());
    for (const Value operand : node.operands) hash.add(rewriter.moved(operand));
    for (const Length& length : rewriter.before().type_of(old).shape) hash.add(length);
    if (const auto* constant = node.as<Constant>()) hash.add(constant->value);
    if (const auto* slice = node.as<Slice>()) hash.add(slice->start);
    if (const auto* clamp = node.as<Clamp>()) {
      hash.add(clamp->low);
      hash.add(clamp->high);
    }
    return hash.value();
  }

  bool operator()(Value left, Value right) const {
    const Graph& graph = rewriter.before();
    if (graph[left].operation != graph[right].operation) return false;
    const auto is_negative = [&](Value value) {
      const auto* constant = graph[value].as<Constant>();
      return constant != nullptr && std::signbit(constant->value);
    };
    // 0 and -0 compare equal, but their reciprocals don't.
    return is_negative(left) == is_negative(right) &&
           lies_like(graph.type_of(left), graph.type_of(right)) &&
           rewriter.moved_operands(left) == rewriter.moved_operands(right);
  }
};

void share_repeats(Rewriter& rewriter) {
  const Graph& before = rewriter.before();
  Aliasing aliasing(before);
  const Computation computation{rewriter};
  std::unordered_set<Value, Computation, Computation> known(before.size(), computation,
                                                            computation);
  rewriter.apply([&](Value old) -> std::optional<Value> {
    if (before[old].as<Outside>() != nullptr) return std::nullopt;
    const Value first = *known.insert(old).first;
    if (first == old || !aliasing.try_to_share(old, first)) return std::nullopt;
    return rewriter.moved(first);
  });
}

}  // namespace

constexpr GraphPass kShareRepeats{
    .name = "share_repeats",
    .run = share_repeats,
    .needs = {Invariant::true_strides},
    .keeps = {Invariant::true_strides, Invariant::kernel_layouts, Invariant::lowerable,
              Invariant::no_dead_nodes},
};

}  // namespace octavo::graph
