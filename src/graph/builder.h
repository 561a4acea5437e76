// Adds nodes with the types that follow from their operands.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace octavo::graph {

/// Views get their true strides, and other results are row-major. It adds each node that is asked
/// for, even one that does nothing, and leaves checking to the verifier.
class Builder {
 public:
  explicit Builder(Graph& graph, int origin = kNoOrigin) : graph_(graph), origin_(origin) {}
  virtual ~Builder() = default;

  /// Sets the origin of the nodes that are added from here on.
  void set_origin(int origin) { origin_ = origin; }
  virtual const Graph& graph() const { return graph_; }
  /// These return copies, which the caller may change.
  Type type_of(Value value) const { return graph().type_of(value); }
  Lengths shape_of(Value value) const { return graph().type_of(value).shape; }
  DType dtype_of(Value value) const { return graph().type_of(value).dtype; }

  /// Adds a node with exactly this type.
  virtual Value add(Operation operation, Operands operands, SharedType type);

  Value input(std::string name, Type type);
  /// Adds an `Outside` that expects its operands' current layouts.
  Value outside(std::string name, Operands operands, SharedType type = {});
  Value constant(double value, DType dtype = DType::float32);

  /// Adds any of the four views. A reshape copies first where no view exists.
  Value view(Operation operation, Value operand, const Lengths& shape);
  Value transpose(Value operand, std::vector<int> axes);
  /// Swaps the last two axes.
  Value transpose(Value operand);
  Value reshape(Value operand, const Lengths& shape);
  Value slice(Value operand, int axis, Length start, Length length, std::int64_t step = 1);
  Value broadcast(Value operand, const Lengths& shape);

  Value copy(Value operand);
  Value copy(Value operand, Lengths strides);
  Value cast(Value operand, DType dtype);
  /// Without `dtype`, it promotes as PyTorch does: an operand of rank 0 gives way to a larger one.
  Value arithmetic(Arithmetic::Kind kind, Value left, Value right, std::optional<DType> dtype = {});
  Value clamp(Value operand, double low, double high);
  Value mark_infinities(Value operand, Value source);
  Value activate(Value operand, Activation kind);
  Value abs(Value operand);
  Value max(Value operand);
  Value product(Value a, Value b);

  Value dequantize(Value codes, const std::vector<Value>& scales,
                   std::vector<std::vector<std::int64_t>> runs, DType dtype);
  /// Adds a product whose result has the kernel's layout. It doesn't copy the operands.
  Value scaled_product(const ScaledProduct& product, Operands operands, DType dtype);
  Value product_amax(Value product);

 private:
  Type row_major_like(Value value) const { return contiguous(dtype_of(value), shape_of(value)); }

  Graph& graph_;
  int origin_;
};

}  // namespace octavo::graph
