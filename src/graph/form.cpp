// The part of the verifier that knows which operands and result suit each operation.
#include <algorithm>
#include <string>
#include <vector>

#include "graph/invariants.h"
#include "ops/product_checks.h"

namespace octavo::graph {
namespace {

class FormCheck {
 public:
  FormCheck(const Graph& graph, Value value, std::string_view culprit)
      : graph_(graph), value_(value), node_(graph[value]), culprit_(culprit) {}

  void run() const {
    const bool is_outside = node_.as<Outside>() != nullptr;
    for (const Value input : node_.operands) {
      if (input < 0 || input >= value_) {
        fail("its operand %" + std::to_string(input) + " doesn't come before it");
      }
      if (!is_outside && !graph_[input].type) fail("it reads no tensor in " + dump(graph_, input));
    }
    want(is_outside || node_.type, "it has no type");
    if (node_.type) check_lengths(*node_.type);
    std::visit([this](const auto& operation) { check(operation); }, node_.operation);
  }

 private:
  [[noreturn]] void fail(std::string_view fault) const {
    throw VerifierError(culprit_, graph_, value_, fault);
  }
  [[noreturn]] void fail_at(int place, const std::string& rule) const {
    fail(rule + ", but operand " + std::to_string(place) + " is " +
         dump(graph_, node_.operands[place]));
  }
  void want(bool holds, std::string_view fault) const {
    if (!holds) fail(fault);
  }

  const Type& result() const { return graph_.type_of(value_); }
  const Type& operand(int place) const { return graph_.type_of(node_.operands[place]); }

  void want_operands(std::size_t count) const {
    if (node_.operands.size() != count) {
      fail("its number of operands should be " + std::to_string(count));
    }
  }
  void want_shape(const Lengths& shape) const {
    if (result().shape != shape) fail("its shape should be " + text(shape));
  }
  void want_dtype_of_operand() const {
    if (result().dtype != operand(0).dtype) fail_at(0, "it can't change the dtype");
  }
  void want_wide(int place) const {
    if (is_fp8(operand(place).dtype)) fail_at(place, "it wants a dtype wider than FP8");
  }
  void want_wide_result() const { want(!is_fp8(result().dtype), "its result can't be FP8"); }
  void want_codes(int place) const {
    if (!is_fp8(operand(place).dtype)) fail_at(place, "it wants FP8 codes");
  }
  void want_operand_shape(int place, std::string_view name, const Lengths& shape) const {
    if (operand(place).shape != shape) {
      fail_at(place, std::string(name) + " should have the shape " + text(shape));
    }
  }
  void want_scale(int place, const Lengths& shape) const {
    if (operand(place).dtype != DType::float32) fail_at(place, "a scale should be float32");
    want_operand_shape(place, "the scale", shape);
  }

  void check_lengths(const Type& type) const {
    want(type.strides.size() == type.shape.size(), "it should have a stride for each axis");
    for (int axis = 0; axis < type.rank(); ++axis) {
      want(type.shape[axis].factor() >= 0, "a length is negative");
      want(type.strides[axis].factor() >= 0, "a stride is negative");
    }
  }

  void check_view() const {
    want_operands(1);
    want_dtype_of_operand();
  }

  void check_elementwise(std::size_t operands) const {
    want_operands(operands);
    want_wide(0);
    want_dtype_of_operand();
    want_shape(operand(0).shape);
  }

  void check_product_shapes(int b_place) const {
    const Lengths& a = operand(0).shape;
    const Lengths& b = operand(b_place).shape;
    if (a.size() < 2) fail_at(0, "it multiplies matrices");
    if (b.size() < 2) fail_at(b_place, "it multiplies matrices");
    if (b[b.size() - 2] != a.back()) fail_at(b_place, "b should have " + a.back().text() + " rows");
    if (b.size() > 2 && !std::equal(a.begin(), a.end() - 2, b.begin(), b.end() - 2)) {
      fail_at(b_place, "b should be stacked like a, which is " + text(a));
    }
    Lengths shape = a;
    shape.back() = b.back();
    want_shape(shape);
  }

  void check_quantized(int place, Granularity granularity) const {
    want_codes(place);
    const std::optional<Lengths> shape = shape_of_scale(operand(place).shape, granularity);
    if (!shape) fail_at(place, "it must be able to count the tiles");
    want_scale(place + 1, *shape);
  }

  void check(const Outside& outside) const {
    want_operands(outside.operand_types.size());
    for (int place = 0; place < std::ssize(node_.operands); ++place) {
      const SharedType& expected = outside.operand_types[place];
      const SharedType& given = graph_[node_.operands[place]].type;
      if (!expected) {
        if (given) fail_at(place, "it expects something without a type");
        continue;
      }
      check_lengths(*expected);
      if (!given || given->dtype != expected->dtype || given->shape != expected->shape) {
        fail_at(place, "it expects " + text(*expected));
      }
    }
  }

  void check(Constant) const {
    want_operands(0);
    want_shape({});
    want_wide_result();
  }

  void check(const Transpose& transpose) const {
    check_view();
    const Lengths& source = operand(0).shape;
    if (transpose.axes.size() != source.size()) fail_at(0, "it should name each axis once");
    Lengths shape;
    shape.reserve(source.size());
    for (const int axis : transpose.axes) {
      if (axis < 0 || axis >= std::ssize(source) || std::ranges::count(transpose.axes, axis) != 1) {
        fail_at(0, "it should name each axis once");
      }
      shape.push_back(source[axis]);
    }
    want_shape(shape);
  }

  void check(Reshape) const {
    check_view();
    if (element_count(result().shape) != element_count(operand(0).shape)) {
      fail_at(0, "it can't change the number of elements");
    }
  }

  void check(const Slice& slice) const {
    check_view();
    Lengths shape = operand(0).shape;
    if (result().rank() != operand(0).rank()) fail_at(0, "it can't change the rank");
    want(slice.axis >= 0 && slice.axis < result().rank(), "it has no such axis");
    want(slice.start.factor() >= 0 && slice.step > 0, "it should start inside and step forward");
    const auto whole = shape[slice.axis].number();
    const auto start = slice.start.number();
    const auto length = result().shape[slice.axis].number();
    if (whole && start && length && *length > 0 && *start + (*length - 1) * slice.step >= *whole) {
      fail_at(0, "it should end inside its operand");
    }
    shape[slice.axis] = result().shape[slice.axis];
    want_shape(shape);
  }

  void check(Broadcast) const {
    check_view();
    if (broadcast_shapes(operand(0).shape, result().shape) != result().shape) {
      fail_at(0, "it can stretch only axes of length 1");
    }
  }

  void check(Copy) const {
    check_view();
    want_shape(operand(0).shape);
  }

  void check(Cast) const {
    want_operands(1);
    want_shape(operand(0).shape);
  }

  void check(Arithmetic) const {
    want_operands(2);
    want_wide(0);
    want_wide(1);
    want_wide_result();
    const std::optional<Lengths> shape = broadcast_shapes(operand(0).shape, operand(1).shape);
    if (!shape) fail_at(1, "it wants a shape that broadcasts with " + text(operand(0).shape));
    want_shape(*shape);
  }

  void check(Clamp) const { check_elementwise(1); }
  void check(Activate) const { check_elementwise(1); }
  void check(Abs) const { check_elementwise(1); }

  void check(MarkInfinities) const {
    check_elementwise(2);
    want_operand_shape(1, "what it looks at", result().shape);
  }

  void check(Max) const {
    want_operands(1);
    want_wide(0);
    want_dtype_of_operand();
    want_shape({});
  }

  void check(Product) const {
    want_operands(2);
    want_wide(0);
    want_wide_result();
    if (operand(1).dtype != operand(0).dtype) fail_at(1, "b should have a's dtype");
    if (operand(0).rank() > 3) fail_at(0, "it takes matrices, or stacks of rank 3");
    if (operand(1).rank() != operand(0).rank()) fail_at(1, "b should have a's rank");
    check_product_shapes(1);
  }

  void check(const Dequantize& dequantize) const {
    want_operands(1 + dequantize.runs.size());
    want_codes(0);
    want_wide_result();
    want_shape(operand(0).shape);
    for (int place = 1; place < std::ssize(node_.operands); ++place) {
      const std::vector<std::int64_t>& runs = dequantize.runs[place - 1];
      const Lengths& scale = operand(place).shape;
      want_wide(place);
      want(std::ssize(runs) == result().rank(), "each scale should have a run for each axis");
      if (scale.size() != runs.size()) fail_at(place, "a scale should have the codes' rank");
      for (int axis = 0; axis < result().rank(); ++axis) {
        const std::int64_t run = runs[axis];
        const bool suits =
            scale[axis] == 1 ? run == 0
                             : run > 0 && result().shape[axis].ceil_divided_by(run) == scale[axis];
        if (!suits) {
          fail_at(place, "a scale should have an entry for each run, and a lone entry the run 0");
        }
      }
    }
  }

  void check(const ScaledProduct& product) const {
    want_operands(4 + product.has_bias + product.has_residual + product.has_out_scale);
    check_product_shapes(2);
    want(product.a_granularity != Granularity::column &&
             product.a_granularity != Granularity::column_tile,
         "the kernel can't scale a in that way");
    want(suits_second_operand(product.b_granularity), "the kernel can't scale b in that way");
    check_quantized(0, product.a_granularity);
    check_quantized(2, product.b_granularity);
    want(operand(0).dtype != DType::e5m2 || operand(2).dtype != DType::e5m2,
         "the kernel can't multiply e5m2 by e5m2");
    want(product.activation != Activation::relu2, "the kernel lacks that activation");
    want(product.has_out_scale == is_fp8(result().dtype),
         "an FP8 result needs an out_scale, and no other takes one");
    want(product.has_out_scale || !product.saturates_infinities, "only an FP8 result saturates");
    int place = 4;
    if (product.has_bias) {
      want_wide(place);
      want_operand_shape(place++, "the bias", {result().shape.back()});
    }
    if (product.has_residual) {
      want_wide(place);
      want_operand_shape(place++, "the residual", result().shape);
    }
    if (product.has_out_scale) want_scale(place, {});
  }

  void check(ProductAmax) const {
    want_operands(1);
    if (graph_[node_.operands[0]].as<ScaledProduct>() == nullptr) {
      fail_at(0, "it wants a scaled product");
    }
    want(result().dtype == DType::float32, "it should be float32");
    want_shape({});
  }

  const Graph& graph_;
  Value value_;
  const Node& node_;
  std::string_view culprit_;
};

}  // namespace

void verify_form(const Graph& graph, Value value, std::string_view culprit) {
  FormCheck(graph, value, culprit).run();
}

}  // namespace octavo::graph
