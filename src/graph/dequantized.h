// FP8 codes with their scale, and which pairs of them the kernel can multiply.
#pragma once

#include <optional>
#include <string>

#include "graph/scale.h"

namespace octavo::graph {

/// The operands of a `Dequantize`. Passes give each at most one scale.
struct Dequantized {
  Value codes = 0;
  Scale scale;
};

Dequantized read_dequantize(const Graph& graph, Value dequantize);
/// Adds a `Product` of two `Dequantize` nodes.
Value add_product(Rewriter& rewriter, const Dequantized& a, const Dequantized& b, DType dtype);

std::optional<Dequantized> viewed(Rewriter& rewriter, const Dequantized& dequantized,
                                  const Operation& view, const Lengths& shape);

enum class Side : std::uint8_t { a, b };

/// The coarsest granularity that can express `scale`, of those that the kernel takes on that side.
std::optional<Granularity> granularity_of(const Scale& scale, Side side);
/// Why the kernel can't multiply the two, and the remedy. Empty if it can.
std::string find_obstacle(const Graph& graph, const Dequantized& a, const Dequantized& b);

}  // namespace octavo::graph
