// The invariants that passes may assume, and the verifier that checks them.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string_view>

#include "graph/graph.h"

namespace octavo::graph {

/// Beside these, a graph must always be well formed: operands come first, their number, shapes and
/// dtypes suit each operation, and an `Outside` gets the shapes and dtypes that it expects.
enum class Invariant : std::uint8_t {
  /// A view has the strides that follow from its operand's, other nodes' elements don't overlap,
  /// and each `Outside` gets the strides that it expects.
  true_strides,
  /// Each `ScaledProduct` has its operands and its result as the kernel reads and writes them.
  kernel_layouts,
  /// No `Dequantize` is left, so that a front end can run every node.
  lowerable,
  /// Every node is an `Outside`, or one depends on it.
  no_dead_nodes,
};

class Invariants {
 public:
  constexpr Invariants(std::initializer_list<Invariant> invariants = {}) {
    for (const Invariant invariant : invariants) bits_ |= 1U << static_cast<unsigned>(invariant);
  }

  constexpr bool has(Invariant invariant) const {
    return (*this & Invariants{invariant}).bits_ != 0;
  }

  friend constexpr Invariants operator&(Invariants left, Invariants right) {
    left.bits_ &= right.bits_;
    return left;
  }
  friend constexpr Invariants operator|(Invariants left, Invariants right) {
    left.bits_ |= right.bits_;
    return left;
  }

 private:
  unsigned bits_ = 0;
};

/// A bug in the rewriter, never in its input. It names the pass, the value and what is wrong.
class VerifierError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
  VerifierError(std::string_view culprit, const Graph& graph, Value value, std::string_view fault);
};

/// Checks that the graph is well formed and has these invariants. `culprit` opens the error, such
/// as "after the pass form_products".
void verify(const Graph& graph, Invariants invariants, std::string_view culprit);
/// Checks that one node is well formed, assuming that those before it are.
void verify_form(const Graph& graph, Value value, std::string_view culprit);

}  // namespace octavo::graph
