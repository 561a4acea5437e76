// Prints a graph. The verifier's errors use this, so it must work on malformed graphs too.
#include <array>
#include <charconv>

#include "graph/graph.h"

namespace octavo::graph {
namespace {

/// The shortest text that reads back as the same number.
std::string number_text(double number) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr};
}

template <typename Integer>
std::string list_text(const std::vector<Integer>& numbers) {
  return text(Lengths(numbers.begin(), numbers.end()));
}

std::string name_of(Granularity granularity) {
  constexpr std::array kNames{"tensor", "row", "column", "row_tile", "column_tile", "block"};
  return kNames.at(static_cast<std::size_t>(granularity));
}

/// The text before a node's operands, and after them.
struct Words {
  std::string name;
  std::string attributes = {};
};

Words words(const Outside& outside) {
  return {"outside", " name=" + outside.name + (outside.consumes_fp8 ? " consumes_fp8" : "")};
}

Words words(const Slice& slice) {
  return {"slice", " axis=" + std::to_string(slice.axis) + " start=" + slice.start.text() +
                       " step=" + std::to_string(slice.step)};
}

Words words(const Arithmetic& arithmetic) {
  constexpr std::array kNames{"add", "multiply", "divide"};
  return {kNames.at(arithmetic.kind)};
}

Words words(const Clamp& clamp) {
  return {"clamp", " low=" + number_text(clamp.low) + " high=" + number_text(clamp.high)};
}

Words words(const Dequantize& dequantize) {
  std::string attributes;
  for (const auto& runs : dequantize.runs) attributes += " runs=" + list_text(runs);
  return {"dequantize", attributes};
}

Words words(const ScaledProduct& product) {
  std::string attributes =
      " a=" + name_of(product.a_granularity) + " b=" + name_of(product.b_granularity);
  if (product.has_bias) attributes += " bias";
  if (product.has_residual) attributes += " residual";
  if (product.activation) attributes += " " + text(*product.activation);
  if (product.has_out_scale) attributes += " out_scale";
  if (product.saturates_infinities) attributes += " saturates_infinities";
  return {"scaled_product", attributes};
}

Words words(const Constant& number) { return {"constant", " value=" + number_text(number.value)}; }
Words words(const Transpose& view) { return {"transpose", " axes=" + list_text(view.axes)}; }
Words words(const Activate& activate) { return {text(activate.kind)}; }
Words words(Reshape) { return {"reshape"}; }
Words words(Broadcast) { return {"broadcast"}; }
Words words(Copy) { return {"copy"}; }
Words words(Cast) { return {"cast"}; }
Words words(MarkInfinities) { return {"mark_infinities"}; }
Words words(Abs) { return {"abs"}; }
Words words(Max) { return {"max"}; }
Words words(Product) { return {"product"}; }
Words words(ProductAmax) { return {"product_amax"}; }

}  // namespace

std::string text(Activation activation) {
  constexpr std::array kNames{"silu", "gelu", "gelu_tanh", "relu2", "relu"};
  return kNames.at(static_cast<std::size_t>(activation));
}

std::string dump(const Graph& graph, Value value) {
  const Node& node = graph[value];
  const auto [name, attributes] =
      std::visit([](const auto& operation) { return words(operation); }, node.operation);
  std::string operands;
  for (const Value operand : node.operands) {
    operands += (operands.empty() ? "%" : ", %") + std::to_string(operand);
  }
  return "%" + std::to_string(value) + " = " + name + "(" + operands + ")" + attributes +
         (node.type ? " : " + text(*node.type) : "");
}

std::string dump(const Graph& graph) {
  std::string lines;
  for (Value value = 0; value < graph.size(); ++value) lines += dump(graph, value) + "\n";
  return lines;
}

}  // namespace octavo::graph
