// Runs the passes, and verifies the graph after each.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octavo::graph {

struct ProductReport {
  int origin = kNoOrigin;
  bool rewritten = false;
  /// Whether FP8 reaches an operand by any path that has no other product on it.
  bool has_fp8_operand = false;
  std::string reason;  ///< why it was left alone, and the remedy
  /// Of "bias", "residual", "relu", "gelu", "gelu_tanh", "silu", "fp8_result" and "amax".
  std::vector<std::string> fusions;
};

struct Rewritten {
  Graph graph;                          ///< keeps every invariant
  std::vector<ProductReport> products;  ///< one for each `Product` and `ScaledProduct` of the input
  std::vector<std::string> passes_run;
};

/// `graph` is well formed and has true strides. `without` names passes to take out, for tests.
Rewritten rewrite(const Graph& graph, std::span<const std::string> without = {});

}  // namespace octavo::graph
