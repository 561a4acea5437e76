#include "graph/interpreter.h"

#include <utility>
#include <vector>

#include "graph/semantics.h"
#include "plan/layout.h"

namespace octavo::graph {
namespace {

class Interpreter {
 public:
  Interpreter(const Graph& graph, Evaluation evaluation, std::span<const std::int64_t> symbols)
      : graph_(graph),
        is_strided_(evaluation == Evaluation::strided),
        symbols_(symbols),
        memories_(graph.size()),
        amaxes_(graph.size()) {}

  void run(const FrontEnd& front_end) {
    for (Value value = 0; value < graph_.size(); ++value) {
      const Node& node = graph_[value];
      if (const auto* outside = node.as<Outside>()) {
        run_outside(value, *outside, front_end);
      } else if (node.as<ProductAmax>() != nullptr) {
        memories_[value] = Memory({{}, {amaxes_[node.operands[0]]}}, {});
      } else if (is_strided_ && is_view(node.operation)) {
        memories_[value] = memory_of_view(node);
      } else {
        run_computation(value);
      }
    }
  }

 private:
  Numbers numbers(const Lengths& lengths) const {
    Numbers result;
    result.reserve(lengths.size());
    for (const Length& length : lengths) result.push_back(length.evaluate(symbols_));
    return result;
  }

  Numbers strides(const Type& type) const {
    return is_strided_ ? numbers(type.strides) : row_major_strides(numbers(type.shape));
  }

  Tensor read(Value value, const Type& type) const {
    return memories_[value].read(numbers(type.shape), strides(type));
  }

  /// Reads an operand as TMA would: with a stride of 1 along K, and the others rounded down to
  /// multiples of 16.
  Tensor read_as_kernel(Value value, int k_axis_from_end) const {
    const Type& type = graph_.type_of(value);
    Numbers steps = numbers(type.strides);
    for (std::int64_t& step : steps) step -= step % kRowAlignmentBytes;
    steps[type.rank() - k_axis_from_end] = 1;
    return memories_[value].read(numbers(type.shape), steps);
  }

  Memory memory_of_view(const Node& node) const {
    const Value operand = node.operands[0];
    const auto* slice = node.as<Slice>();
    if (slice == nullptr) return memories_[operand];
    const Length start = slice->start * graph_.type_of(operand).strides[slice->axis];
    return memories_[operand].advanced(start.evaluate(symbols_));
  }

  void run_outside(Value value, const Outside& outside, const FrontEnd& front_end) {
    const Node& node = graph_[value];
    std::vector<Tensor> operands(node.operands.size());
    for (std::size_t place = 0; place < operands.size(); ++place) {
      if (const auto& expected = outside.operand_types[place]) {
        operands[place] = read(node.operands[place], *expected);
      }
    }
    Tensor result;
    if (node.type) {
      result.shape = numbers(node.type->shape);
      result.elements.resize(element_count(node.type->shape).evaluate(symbols_));
    }
    front_end(node, operands, result);
    if (!node.type) return;

    for (double& element : result.elements) element = round_to(node.type->dtype, element);
    // An input's elements may overlap, and logical evaluation must then see them repeat as well.
    const Numbers given_strides = numbers(node.type->strides);
    const Tensor held = Memory(result, given_strides).read(result.shape, given_strides);
    memories_[value] = Memory(held, strides(*node.type));
  }

  void run_computation(Value value) {
    const Node& node = graph_[value];
    const Type& type = graph_.type_of(value);
    const bool is_kernel = is_strided_ && node.as<ScaledProduct>() != nullptr;
    std::vector<Tensor> operands;
    operands.reserve(node.operands.size());
    for (const Value operand : node.operands) {
      operands.push_back(read(operand, graph_.type_of(operand)));
    }
    if (is_kernel) {
      operands[0] = read_as_kernel(node.operands[0], 1);
      operands[2] = read_as_kernel(node.operands[2], 2);
    }
    const auto [result, amax] =
        compute(node.operation, operands, type.dtype, numbers(type.shape), symbols_);
    const Type written = is_kernel ? layout_of_product(type.dtype, type.shape) : type;
    memories_[value] = Memory(result, strides(written));
    amaxes_[value] = amax;
  }

  const Graph& graph_;
  bool is_strided_;
  std::span<const std::int64_t> symbols_;
  std::vector<Memory> memories_;
  std::vector<double> amaxes_;
};

}  // namespace

void interpret(const Graph& graph, Evaluation evaluation, std::span<const std::int64_t> symbols,
               const FrontEnd& front_end) {
  Interpreter(graph, evaluation, symbols).run(front_end);
}

}  // namespace octavo::graph
