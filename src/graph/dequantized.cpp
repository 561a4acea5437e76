#include "graph/dequantized.h"

#include <algorithm>
#include <utility>

namespace octavo::graph {
namespace {

Value add_dequantize(Rewriter& rewriter, const Dequantized& dequantized, DType dtype) {
  const auto& [codes, scale] = dequantized;
  if (!scale.entries) return rewriter.dequantize(codes, {}, {}, dtype);
  return rewriter.dequantize(codes, {entries_of(rewriter, scale)}, {scale.runs}, dtype);
}

std::int64_t run_along_k(const Scale& scale, Side side) {
  return scale.runs[scale.runs.size() - (side == Side::a ? 1 : 2)];
}

/// The run along M for a, and along N for b.
std::int64_t run_across_k(const Scale& scale, Side side) {
  return run_along_k(scale, side == Side::a ? Side::b : Side::a);
}

std::string describe_unsuitable_scale(const Scale& scale, Side side) {
  const auto every = [](std::int64_t run) {
    return run == 1 ? "at each step" : "every " + std::to_string(run) + " steps";
  };
  const std::int64_t along = run_along_k(scale, side);
  const std::int64_t across = run_across_k(scale, side);
  const std::string name = side == Side::a ? "a" : "b";
  std::string fault = "the scale of " + name + " changes " + every(along) + " along K";
  if (along % kTileLength != 0) {
    fault += ", the axis that is summed";
  } else if (side == Side::b && across % kTileLength != 0) {
    fault += " and " + every(across) + " along N";
  } else {
    fault = "the tiles of " + name + ", which is " + text(scale.shape) + ", can't be counted";
  }
  return fault + "; scale " + name +
         (side == Side::a ? " by tensor, row, (1, 128) or (128, 128)"
                          : " by tensor, column or (128, 128)");
}

}  // namespace

Dequantized read_dequantize(const Graph& graph, Value dequantize) {
  const Node& node = graph[dequantize];
  Dequantized parts{node.operands[0], unit_scale(graph.type_of(dequantize).shape)};
  if (node.operands.size() > 1) {
    parts.scale.entries = node.operands[1];
    parts.scale.runs = std::get<Dequantize>(node.operation).runs[0];
    parts.scale.counts = graph.type_of(node.operands[1]).shape;
  }
  return parts;
}

Value add_product(Rewriter& rewriter, const Dequantized& a, const Dequantized& b, DType dtype) {
  const Value first = add_dequantize(rewriter, a, dtype);
  return rewriter.product(first, add_dequantize(rewriter, b, dtype));
}

std::optional<Dequantized> viewed(Rewriter& rewriter, const Dequantized& dequantized,
                                  const Operation& view, const Lengths& shape) {
  std::optional<Scale> scale = viewed(rewriter, dequantized.scale, view, shape);
  if (!scale) return std::nullopt;
  return Dequantized{rewriter.view(view, dequantized.codes, shape), *std::move(scale)};
}

std::optional<Granularity> granularity_of(const Scale& scale, Side side) {
  if (std::ranges::count(scale.runs, 0) == std::ssize(scale.runs)) return Granularity::tensor;
  const std::int64_t along = run_along_k(scale, side);
  if (along == 0) return side == Side::a ? Granularity::row : Granularity::column;
  if (along % kTileLength != 0) return std::nullopt;
  if (run_across_k(scale, side) % kTileLength == 0 &&
      shape_of_scale(scale.shape, Granularity::block)) {
    return Granularity::block;
  }
  if (side == Side::a && shape_of_scale(scale.shape, Granularity::row_tile)) {
    return Granularity::row_tile;
  }
  return std::nullopt;
}

std::string find_obstacle(const Graph& graph, const Dequantized& a, const Dequantized& b) {
  if (graph.type_of(a.codes).dtype == DType::e5m2 && graph.type_of(b.codes).dtype == DType::e5m2) {
    return "a and b are both float8_e5m2; quantize one of them to float8_e4m3fn";
  }
  if (!granularity_of(a.scale, Side::a)) return describe_unsuitable_scale(a.scale, Side::a);
  if (!granularity_of(b.scale, Side::b)) return describe_unsuitable_scale(b.scale, Side::b);
  return {};
}

}  // namespace octavo::graph
