// What passes may take for granted, and the verifier that holds them to it.
#pragma once

#include <cstdint>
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
  /// An `Outside` depends on every other node.
  no_dead_nodes,
};

/// A fault of the rewriter, never of its input. It names the pass, the value and what is wrong.
class VerifierError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
  VerifierError(std::string_view culprit, const Graph& graph, Value value, std::string_view fault);
};

/// `culprit` opens the error, such as "after the pass form_products".
void verify_form(const Graph& graph, std::string_view culprit);
/// Of a graph that is well formed.
void verify(const Graph& graph, Invariant invariant, std::string_view culprit);

}  // namespace octavo::graph
