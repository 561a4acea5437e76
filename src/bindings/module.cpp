// The private module octavo._core. Its callers allocate every output.
#include <nanobind/nanobind.h>

#include <algorithm>

#include "bindings/codec.h"
#include "bindings/costs.h"
#include "bindings/tensors.h"
#include "layers/linear.h"
#include "octavo/matmul.h"
#include "octavo/quantize.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;
using nb::literals::operator""_a;

void quantize_tensor(handle host, handle x, handle data, handle scale, Granularity granularity,
                     bool power_of_two, float amax_limit, bool scale_is_given) {
  Tensors tensors("quantize");
  const View input = tensors.stack("x", x);
  const QuantizedView out{tensors.stack("dtype", data), tensors.stack("scale", scale), granularity};
  tensors.run(host, [&](const Context& context) {
    quantize(input, out, {power_of_two, amax_limit, scale_is_given}, context);
  });
}

void dequantize_tensor(handle host, handle data, handle scale, Granularity granularity,
                       handle out) {
  Tensors tensors("dequantize");
  const QuantizedView x{tensors.stack("data", data), tensors.stack("scale", scale), granularity};
  const View result = tensors.stack("dtype", out);
  tensors.run(host, Workspace::none,
              [&](const Context& context) { dequantize(x, result, context); });
}

void multiply_tensors(handle host, handle a_data, handle a_scale, Granularity a_granularity,
                      handle b_data, handle b_scale, Granularity b_granularity, handle bias,
                      handle out, bool fast_accumulation) {
  Tensors tensors("matmul");
  const QuantizedView a{tensors.stack("a", a_data), tensors.stack("a", a_scale), a_granularity};
  const QuantizedView b{tensors.stack("b", b_data), tensors.stack("b", b_scale), b_granularity};
  const MatmulOptions options{tensors.optional_matrix("bias", bias), fast_accumulation};
  const View result = tensors.stack("out_dtype", out);
  tensors.run(host, [&](const Context& context) { matmul(a, b, result, options, context); });
}

/// Scales by block may come with a spare row.
View saved_scale(View scale, const View& operand, Recipe recipe) {
  if (recipe == Recipe::blockwise) {
    const Shape needed = scale_shape(operand.shape, Granularity::block);
    scale.shape.rows = std::min(scale.shape.rows, needed.rows);
  }
  return scale;
}

void run_linear_forward(handle host, Recipe recipe, handle x, handle weight, handle bias, handle y,
                        handle x_codes, handle x_scale, handle weight_scale) {
  Tensors tensors("linear");
  LinearForward pass{tensors.matrix("x", x),
                     tensors.matrix("weight", weight),
                     tensors.optional_matrix("bias", bias),
                     tensors.matrix("the output", y),
                     tensors.optional_matrix("the saved input", x_codes),
                     tensors.optional_matrix("the input's scale", x_scale),
                     tensors.matrix("the weight's scale", weight_scale)};
  if (pass.x_scale) pass.x_scale = saved_scale(*pass.x_scale, pass.x, recipe);
  pass.weight_scale = saved_scale(pass.weight_scale, pass.weight, recipe);
  tensors.run(host, [&](const Context& context) { linear_forward(pass, recipe, context); });
}

void run_linear_backward(handle host, Recipe recipe, handle gradient, handle weight,
                         handle weight_scale, handle x_codes, handle x_scale, handle x_gradient,
                         handle weight_gradient, handle bias_gradient) {
  Tensors tensors("linear");
  LinearBackward pass;
  pass.gradient = tensors.matrix("the gradient", gradient);
  if (!x_gradient.is_none()) {
    pass.input = {tensors.matrix("weight", weight),
                  tensors.matrix("the weight's scale", weight_scale),
                  tensors.matrix("the input's gradient", x_gradient)};
    pass.input->weight_scale = saved_scale(pass.input->weight_scale, pass.input->weight, recipe);
  }
  if (!weight_gradient.is_none()) {
    pass.weight = {tensors.matrix("the saved input", x_codes),
                   tensors.matrix("the input's scale", x_scale),
                   tensors.matrix("the weight's gradient", weight_gradient)};
    pass.weight->x_scale = saved_scale(pass.weight->x_scale, pass.weight->x_codes, recipe);
  }
  pass.bias = tensors.optional_matrix("the bias's gradient", bias_gradient);
  tensors.run(host, [&](const Context& context) { linear_backward(pass, recipe, context); });
}

void run_gradient_cast(handle host, handle gradient, handle weight_scale, handle x_scale,
                       handle row_codes, handle row_scales, handle column_codes,
                       handle column_scales) {
  Tensors tensors("cast_gradient");
  const auto form = [&](handle codes, handle scales) {
    return QuantizedView{tensors.matrix("codes", codes), tensors.matrix("scales", scales),
                         Granularity::row_tile};
  };
  const GradientCast pass{tensors.matrix("gradient", gradient),
                          tensors.matrix("weight_scale", weight_scale),
                          tensors.matrix("x_scale", x_scale), form(row_codes, row_scales),
                          form(column_codes, column_scales)};
  tensors.run(host, Workspace::none, [&](const Context& context) { cast_gradient(pass, context); });
}

/// nanobind itself turns ValueError and DeviceError into ValueError and RuntimeError.
void translate_type_error(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

void define(nb::module_& module) {
  nb::register_exception_translator(translate_type_error);
  nb::enum_<Granularity>(module, "Granularity")
      .value("tensor", Granularity::tensor)
      .value("row", Granularity::row)
      .value("column", Granularity::column)
      .value("row_tile", Granularity::row_tile)
      .value("column_tile", Granularity::column_tile)
      .value("block", Granularity::block);
  nb::enum_<Recipe>(module, "Recipe")
      .value("rowwise", Recipe::rowwise)
      .value("tensorwise", Recipe::tensorwise)
      .value("blockwise", Recipe::blockwise);

  module.def("built_with_cuda", built_with_cuda);
  module.def("quantize", quantize_tensor);
  module.def("dequantize", dequantize_tensor);
  define_codec(module);
  module.def("matmul", multiply_tensors, "host"_a, "a_data"_a, "a_scale"_a, "a_granularity"_a,
             "b_data"_a, "b_scale"_a, "b_granularity"_a, "bias"_a.none(), "out"_a,
             "fast_accumulation"_a);
  module.def("linear_forward", run_linear_forward, "host"_a, "recipe"_a, "x"_a, "weight"_a,
             "bias"_a.none(), "y"_a, "x_codes"_a.none(), "x_scale"_a.none(), "weight_scale"_a);
  module.def("linear_backward", run_linear_backward, "host"_a, "recipe"_a, "gradient"_a,
             "weight"_a.none(), "weight_scale"_a.none(), "x_codes"_a.none(), "x_scale"_a.none(),
             "x_gradient"_a.none(), "weight_gradient"_a.none(), "bias_gradient"_a.none());
  module.def("cast_gradient", run_gradient_cast);
  define_costs(module);
}

}  // namespace
}  // namespace octavo::bindings

NB_MODULE(_core, module) { octavo::bindings::define(module); }
