#include "bindings/graph.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/invariants.h"
#include "graph/pipeline.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using namespace graph;  // NOLINT(*-using-namespace): this file names all of it

void define_types(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::float32)
      .value("float16", DType::float16)
      .value("bfloat16", DType::bfloat16)
      .value("e4m3", DType::e4m3)
      .value("e5m2", DType::e5m2);
  nb::class_<Length::Term>(module, "Term")
      .def_ro("factor", &Length::Term::factor)
      .def_ro("symbols", &Length::Term::symbols)
      .def_ro("divisor", &Length::Term::divisor);
  nb::class_<Length>(module, "Length")
      .def(nb::init<std::int64_t>())
      .def_static("symbol", &Length::symbol)
      .def_prop_ro("factor", &Length::factor)
      .def_prop_ro("terms",
                   [](const Length& length) {
                     return std::vector(length.terms().begin(), length.terms().end());
                   })
      .def("ceil_divided_by", &Length::ceil_divided_by)
      .def("__mul__", [](const Length& left, const Length& right) { return left * right; })
      .def("__repr__", &Length::text);
  nb::class_<Type>(module, "Type")
      .def(nb::init<DType, Lengths, Lengths>())
      .def_static("contiguous", contiguous)
      .def_ro("dtype", &Type::dtype)
      .def_ro("shape", &Type::shape)
      .def_ro("strides", &Type::strides)
      .def("lies_like", lies_like)
      .def("has_aligned_rows", has_aligned_rows)
      .def("__repr__", [](const Type& type) { return text(type); });
}

template <typename Kind, typename... Fields>
nb::class_<Kind> define_operation(nb::module_& module, const char* name) {
  return nb::class_<Kind>(module, name).def(nb::init<Fields...>());
}

void define_operations(nb::module_& module) {
  nb::class_<Outside>(module, "Outside")
      .def("__init__", [](Outside* self, std::string name, bool consumes_fp8) {
        new (self) Outside{std::move(name), {}, consumes_fp8};
      });
  define_operation<Constant, double>(module, "Constant").def_ro("value", &Constant::value);
  define_operation<Transpose, std::vector<int>>(module, "Transpose")
      .def_ro("axes", &Transpose::axes);
  define_operation<Reshape>(module, "Reshape");
  define_operation<Slice, int, Length, std::int64_t>(module, "Slice")
      .def_ro("axis", &Slice::axis)
      .def_ro("start", &Slice::start)
      .def_ro("step", &Slice::step);
  define_operation<Broadcast>(module, "Broadcast");
  define_operation<Copy>(module, "Copy");
  define_operation<Cast>(module, "Cast");
  nb::enum_<Arithmetic::Kind>(module, "ArithmeticKind")
      .value("add", Arithmetic::add)
      .value("multiply", Arithmetic::multiply)
      .value("divide", Arithmetic::divide);
  define_operation<Arithmetic, Arithmetic::Kind>(module, "Arithmetic")
      .def_ro("kind", &Arithmetic::kind);
  define_operation<Clamp, double, double>(module, "Clamp")
      .def_ro("low", &Clamp::low)
      .def_ro("high", &Clamp::high);
  define_operation<MarkInfinities>(module, "MarkInfinities");
  define_operation<Activate, Activation>(module, "Activate").def_ro("kind", &Activate::kind);
  define_operation<Abs>(module, "Abs");
  define_operation<Max>(module, "Max");
  define_operation<Product>(module, "Product");
  nb::class_<Dequantize>(module, "Dequantize").def_ro("runs", &Dequantize::runs);
  nb::class_<ScaledProduct>(module, "ScaledProduct")
      .def_ro("a_granularity", &ScaledProduct::a_granularity)
      .def_ro("b_granularity", &ScaledProduct::b_granularity)
      .def_ro("has_bias", &ScaledProduct::has_bias)
      .def_ro("has_residual", &ScaledProduct::has_residual)
      .def_ro("activation", &ScaledProduct::activation)
      .def_ro("has_out_scale", &ScaledProduct::has_out_scale)
      .def_ro("saturates_infinities", &ScaledProduct::saturates_infinities);
  define_operation<ProductAmax>(module, "ProductAmax");
}

/// Whether the verifier would take such a node. The front end leaves any other outside.
bool can_express(Operation operation, const std::vector<Type>& operands, Type result) {
  Graph trial;
  std::vector<Value> inputs;
  inputs.reserve(operands.size());
  for (const Type& operand : operands) inputs.push_back(trial.add({Outside{}, {}, operand}));
  trial.add({std::move(operation), inputs, std::move(result)});
  try {
    verify(trial, {Invariant::true_strides}, "");
  } catch (const VerifierError&) {
    return false;
  }
  return true;
}

void define_nodes(nb::module_& module) {
  nb::class_<Node>(module, "Node")
      .def_ro("operation", &Node::operation)
      .def_prop_ro("operands", [](const Node& node) -> std::vector<Value> { return node.operands; })
      .def_prop_ro("type", [](const Node& node) { return node.type.copy(); })
      .def_ro("origin", &Node::origin)
      .def_prop_ro("is_view", [](const Node& node) { return is_view(node.operation); })
      .def("computes", [](const Node& node, const Operation& operation) {
        return node.operation == operation;
      });
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def(
          "add",
          [](Graph& self, Operation operation, const std::vector<Value>& operands,
             const std::optional<Type>& type,
             int origin) { return self.add({std::move(operation), operands, type, origin}); },
          "operation"_a, "operands"_a, "type"_a.none(), "origin"_a)
      .def("nodes",
           [](const Graph& self) { return std::vector(self.nodes().begin(), self.nodes().end()); })
      .def("__repr__", [](const Graph& self) { return dump(self); });
  module.attr("NO_ORIGIN") = kNoOrigin;
  module.def("can_express", can_express);
}

void define_pipeline(nb::module_& module) {
  nb::class_<ProductReport>(module, "ProductReport")
      .def_ro("origin", &ProductReport::origin)
      .def_ro("rewritten", &ProductReport::rewritten)
      .def_ro("has_fp8_operand", &ProductReport::has_fp8_operand)
      .def_ro("reason", &ProductReport::reason)
      .def_ro("fusions", &ProductReport::fusions);
  nb::class_<Rewritten>(module, "Rewritten")
      .def_ro("graph", &Rewritten::graph)
      .def_ro("products", &Rewritten::products);
  module.def("rewrite", [](const Graph& given) { return rewrite(given); });
}

}  // namespace

void define_graph(nb::module_& module) {
  nb::module_ submodule = module.def_submodule("graph");
  define_types(submodule);
  define_operations(submodule);
  define_nodes(submodule);
  define_pipeline(submodule);
}

}  // namespace octavo::bindings
