// Seeded graphs of products in the rewriter's patterns, and of near misses.
#pragma once

#include <cstdint>
#include <vector>

#include "graph/graph.h"
#include "graph/tensor.h"

namespace octavo::graph {

/// What the rewriter owes a product.
enum class Fate : std::uint8_t { rewritten, left_alone, either };

struct RandomGraph {
  Graph graph;
  Numbers symbols;
  std::vector<Fate> fates;  ///< by the products' origins
};

RandomGraph draw_graph(std::uint64_t seed);

}  // namespace octavo::graph
