// Builds graphs as PyTorch traces them, and checks what every rewriting of one must keep.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "graph/builder.h"
#include "graph/pipeline.h"

namespace octavo::graph {

using Fusions = std::vector<std::string>;

class PassTest : public testing::Test {
 public:
  /// Starts another graph.
  void clear() { graph = {}; }

  Value input(DType dtype, const Lengths& shape);
  Value column_major(DType dtype, const Lengths& shape);
  Value scale(const Lengths& shape = {});
  /// An `Outside` with a result like `value`.
  Value outside(Value value);
  void output(const std::vector<Value>& values);

  Value add(Value left, Value right) { return build.arithmetic(Arithmetic::add, left, right); }
  Value times(Value left, Value right);
  Value over(Value left, Value right);
  Value amax(Value value) { return build.max(build.abs(value)); }

  /// In bfloat16.
  Value dequantize(Value codes, Value codes_scale);
  /// New codes with one scale, dequantized.
  Value operand(const Lengths& shape, DType dtype = DType::e4m3);
  /// Of two new operands.
  Value product(const Length& rows, const Length& columns);
  /// The first half of `fake_quantize`.
  Value quantize(Value value, Value codes_scale, DType dtype = DType::e4m3);
  Value fake_quantize(Value value, Value codes_scale, DType dtype = DType::e4m3);

  /// Rewrites the graph. Its values and the order of its `Outside` nodes must stay, it must gain no
  /// product, and a second run must change nothing.
  void run();

  /// Of the rewritten graph.
  template <typename Kind>
  int count() const {
    return std::ranges::count_if(result.graph.nodes(),
                                 [](const Node& node) { return node.as<Kind>() != nullptr; });
  }
  /// Of the rewritten graph, which must have one.
  const Node& scaled_product() const;
  void expect_granularities(Granularity a, Granularity b) const;
  /// For each product, all of which must be rewritten.
  void expect_fusions(const std::vector<Fusions>& fusions) const;
  /// The one product stays as it is, and so does the rest of the graph.
  void expect_refusal(const std::string& reason) const;

  Graph graph;
  Builder build{graph};
  Rewritten result;
  const Length tokens = Length::symbol(0);

 private:
  std::string new_name(const std::string& kind) const;
};

}  // namespace octavo::graph
