// A reference interpreter. It runs a graph in two ways, which agree unless a layout is wrong.
#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "graph/graph.h"
#include "graph/tensor.h"

namespace octavo::graph {

enum class Evaluation : std::uint8_t {
  /// By the operations' definitions alone.
  logical,
  /// Through buffers. A view computes nothing: it is its operand's memory under the strides that it
  /// claims. A `ScaledProduct` reads and writes as the kernel does, whatever the types say, and an
  /// `Outside` reads with the strides that it expects.
  strided,
};

/// Stands in for the front end. It gets each `Outside` with its operands, and fills in the result,
/// which starts as zeros. An operand without a type is a tensor of no axes and no elements.
using FrontEnd = std::function<void(const Node& node, std::span<const Tensor> operands, Tensor&)>;

/// `graph` is well formed, and needs no other invariant. All arithmetic is in float64, and only FP8
/// rounds, so a rewrite that is right changes no more than the last few places.
void interpret(const Graph& graph, Evaluation evaluation, std::span<const std::int64_t> symbols,
               const FrontEnd& front_end);

}  // namespace octavo::graph
