#include "graph/passes/pass_test.h"

#include <array>
#include <stdexcept>
#include <utility>

#include "graph/readings.h"

namespace octavo::graph {
namespace {

using enum DType;

std::vector<Outside> outside_nodes(const Graph& graph) {
  std::vector<Outside> nodes;
  for (const Node& node : graph.nodes()) {
    if (const auto* outside = node.as<Outside>()) nodes.push_back(*outside);
  }
  return nodes;
}

}  // namespace

std::string PassTest::new_name(const std::string& kind) const {
  return kind + std::to_string(graph.size());
}

Value PassTest::input(DType dtype, const Lengths& shape) {
  return build.input(new_name("input"), contiguous(dtype, shape));
}

Value PassTest::column_major(DType dtype, const Lengths& shape) {
  return build.input(new_name("input"), {dtype, shape, {1, shape[0]}});
}

Value PassTest::scale(const Lengths& shape) {
  return build.input(new_name("scale"), contiguous(float32, shape));
}

Value PassTest::outside(Value value) {
  return build.outside(new_name("step"), {value},
                       contiguous(build.dtype_of(value), build.shape_of(value)));
}

void PassTest::output(const std::vector<Value>& values) {
  build.outside(new_name("output"), values);
}

Value PassTest::times(Value left, Value right) {
  return build.arithmetic(Arithmetic::multiply, left, right);
}

Value PassTest::over(Value left, Value right) {
  return build.arithmetic(Arithmetic::divide, left, right);
}

Value PassTest::dequantize(Value codes, Value codes_scale) {
  return build.cast(times(build.cast(codes, float32), codes_scale), bfloat16);
}

Value PassTest::operand(const Lengths& shape, DType dtype) {
  const Value codes = input(dtype, shape);
  return dequantize(codes, scale());
}

Value PassTest::product(const Length& rows, const Length& columns) {
  const Value a = operand({rows, 16});
  return build.product(a, build.transpose(operand({columns, 16})));
}

Value PassTest::quantize(Value value, Value codes_scale, DType dtype) {
  const double largest = dtype == e4m3 ? 448 : 57344;
  const Value wide = build.cast(value, float32);
  const Value scaled = times(wide, over(build.constant(1), codes_scale));
  return build.cast(build.mark_infinities(build.clamp(scaled, -largest, largest), value), dtype);
}

Value PassTest::fake_quantize(Value value, Value codes_scale, DType dtype) {
  return dequantize(quantize(value, codes_scale, dtype), codes_scale);
}

void PassTest::run() {
  result = rewrite(graph);
  SCOPED_TRACE("before:\n" + dump(graph) + "after:\n" + dump(result.graph));
  const bool is_dynamic = dump(graph).find("s0") != std::string::npos;
  EXPECT_TRUE(computes_the_same(result.graph, graph, std::array<std::int64_t, 1>{3}));
  if (is_dynamic) {
    EXPECT_TRUE(computes_the_same(result.graph, graph, std::array<std::int64_t, 1>{130}));
  }
  EXPECT_TRUE(outside_nodes(result.graph) == outside_nodes(graph));
  EXPECT_LE(count<Product>() + count<ScaledProduct>(), std::ssize(result.products));
  EXPECT_TRUE(rewrite(result.graph).graph == result.graph);
}

const Node& PassTest::scaled_product() const {
  for (const Node& node : result.graph.nodes()) {
    if (node.as<ScaledProduct>() != nullptr) return node;
  }
  throw std::logic_error("no product was rewritten: " + result.products.at(0).reason);
}

void PassTest::expect_granularities(Granularity a, Granularity b) const {
  const auto& formed = std::get<ScaledProduct>(scaled_product().operation);
  EXPECT_TRUE(formed.a_granularity == a && formed.b_granularity == b) << dump(result.graph);
}

void PassTest::expect_fusions(const std::vector<Fusions>& fusions) const {
  std::vector<Fusions> reported;
  for (const ProductReport& report : result.products) {
    EXPECT_TRUE(report.rewritten) << report.reason;
    reported.push_back(report.fusions);
  }
  EXPECT_EQ(reported, fusions) << dump(result.graph);
}

void PassTest::expect_refusal(const std::string& reason) const {
  const ProductReport& report = result.products.at(0);
  EXPECT_FALSE(report.rewritten);
  EXPECT_TRUE(report.has_fp8_operand);
  EXPECT_EQ(report.reason, reason);
  EXPECT_EQ(dump(result.graph), dump(graph));
}

}  // namespace octavo::graph
