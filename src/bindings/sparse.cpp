#include "bindings/sparse.h"

#include "bindings/symbolic_size.h"
#include "bindings/tensors.h"
#include "ops/sparse.h"
#include "plan/sparse_matrix.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;
using nb::literals::operator""_a;

nb::tuple sparse_sizes(const nb::object& rows, const nb::object& columns) {
  const SymbolicSize width(columns);
  return nb::make_tuple(kept_columns(width).value(),
                        metadata_bytes(SymbolicSize(rows), width).value());
}

void sparsify_tensor(handle host, handle x, handle out, SparseActivation activation, Keep keep,
                     bool scale_is_given) {
  Tensors tensors("sparse.sparsify");
  const View input = tensors.stack("x", x);
  const SparseView result = tensors.sparse(out);
  tensors.run(host, [&](const Context& context) {
    sparsify(input, result, {activation, keep, scale_is_given}, context);
  });
}

void dequantize_sparse(handle host, handle x, handle out) {
  Tensors tensors("dequantize");
  const SparseView source = tensors.sparse(x);
  const View result = tensors.stack("dtype", out);
  tensors.run(host, [&](const Context& context) { dequantize(source, result, context); });
}

/// `dense` is the first operand if the product is transposed, and otherwise the second.
void multiply_sparse(handle host, handle sparse, handle dense, bool is_transposed, handle bias,
                     handle out, bool fast_accumulation) {
  Tensors tensors("matmul");
  const SparseView pruned = tensors.sparse(sparse);
  const auto [data, scale, granularity] = unpack<3>(dense);
  const char* const name = is_transposed ? "a" : "b";
  const QuantizedView other{tensors.stack(name, data), tensors.stack(name, scale),
                            nb::cast<Granularity>(granularity)};
  const MatmulOptions options{tensors.optional_matrix("bias", bias), fast_accumulation};
  const View result = tensors.stack("out_dtype", out);
  tensors.run(host, [&](const Context& context) {
    if (is_transposed) return matmul_transposed(other, pruned, result, options, context);
    matmul(pruned, other, result, options, context);
  });
}

}  // namespace

void define_sparse(nb::module_& module) {
  nb::enum_<SparseActivation>(module, "SparseActivation")
      .value("identity", SparseActivation::identity)
      .value("relu2", SparseActivation::relu2);
  nb::enum_<Keep>(module, "Keep").value("magnitude", Keep::magnitude).value("value", Keep::value);
  module.attr("SPARSE_GROUP") = kSparseGroup;
  module.attr("SPARSE_KEPT") = kSparseKept;

  module.def("sparse_sizes", sparse_sizes);
  module.def("sparsify", sparsify_tensor);
  module.def("dequantize_sparse", dequantize_sparse);
  module.def("matmul_sparse", multiply_sparse, "host"_a, "sparse"_a, "dense"_a, "is_transposed"_a,
             "bias"_a.none(), "out"_a, "fast_accumulation"_a);
}

}  // namespace octavo::bindings
