// The chance, the inputs and the layouts that all parts of a random graph draw on.
#pragma once

#include <initializer_list>
#include <string>

#include "graph/builder.h"
#include "harness/random.h"

namespace octavo::graph {

/// Compilers evaluate arguments in different orders, so no call may have two that draw.
class Draws {
 public:
  Draws(Graph& graph, std::uint64_t seed);

  Builder& build() { return build_; }
  bool chance(int percent) { return random_.between(0, 99) < percent; }
  int between(int low, int high) { return random_.between(low, high); }
  template <typename Choice>
  Choice pick(std::initializer_list<Choice> choices) {
    return pick<Choice>(std::vector(choices));
  }
  template <typename Choice>
  Choice pick(const std::vector<Choice>& choices) {
    return random_.pick(choices);
  }
  std::vector<int> permutation(int count);

  DType wide_dtype();
  /// Row-major, in another order, with gaps or expanded. In some graphs, not all are finite.
  Value input(DType dtype, const Lengths& shape);
  /// Mostly an input. It may be a product of two, or stored in FP8, and at rank 0 also a constant
  /// or one that is on offer.
  Value scale(const Lengths& shape);
  Value offer_scale(Value scale) { return offered_scales_.emplace_back(scale); }
  /// Computes it anew, with up to `depth` of the steps before it.
  Value repeat(Value value, int depth);
  /// Has an `Outside` read it, whose result is like it.
  Value read_outside(Value value);

  /// These mostly keep the order of their operand's axes in memory, as PyTorch does.
  Value elementwise(Operation operation, Operands operands);
  Value cast(Value operand, DType dtype);
  /// Either way round, where that means the same.
  Value arithmetic(Arithmetic::Kind kind, Value left, Value right);

 private:
  Type random_layout(DType dtype, const Lengths& shape);
  Type laid_out_like(Value model, DType dtype, const Lengths& shape);
  std::string name(const std::string& stem);

  Builder build_;
  test::Random random_;
  bool has_nonfinite_inputs_;
  std::vector<Value> offered_scales_;
};

}  // namespace octavo::graph
