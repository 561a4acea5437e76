#include <array>

#include "layers/linear.h"
#include "layers/recipe_casts.h"
#include "ops/cast.h"
#include "ops/multiply.h"

namespace octavo {

void linear_forward(const LinearForward& pass, Recipe recipe, const Context& context) {
  Call call("linear", context);
  const Checks& check = call.check();
  const RecipeCasts casts = RecipeCasts::of(recipe);
  check.float_view("x", pass.x);
  check.float_view("weight", pass.weight);
  if (pass.x.shape.columns != pass.weight.shape.columns) {
    check.fail("x has ", pass.x.shape.columns, " features, but weight is ", pass.weight.shape,
               " and so takes ", pass.weight.shape.columns);
  }
  if (pass.bias) check.vector("bias", *pass.bias, pass.weight.shape.rows);
  check.output("the output", pass.y, {1, pass.x.shape.rows, pass.weight.shape.rows});

  call.expect_products(1);
  const QuantizedView weight{call.take_codes(DType::e4m3, pass.weight.shape), pass.weight_scale,
                             casts.weight};
  check.quantized_output("the weight", weight);
  std::array<CastTarget, 2> forms;
  std::size_t form_count = 0;
  if (!pass.x_codes || !casts.saves_forward_input()) {
    forms.at(form_count++) = {call.take_operand(DType::e4m3, pass.x.shape, casts.input),
                              casts.operand_rule()};
  }
  if (pass.x_codes && pass.x_scale) {
    const QuantizedView saved{*pass.x_codes, *pass.x_scale, casts.weight};
    check.shape("the saved input", saved.data, pass.x.shape);
    check.quantized_output("the saved input", saved);
    forms.at(form_count++) = {saved, casts.operand_rule()};
  }
  const QuantizedView& x = forms[0].out;

  // X first: the operation before has just left it in the L2 cache.
  cast(call, pass.x, std::span(forms.data(), form_count));
  cast(call, pass.weight, {weight, casts.operand_rule()});
  multiply(call, Operand::of(x), Operand::of(weight), pass.y, {.bias = pass.bias});
}

}  // namespace octavo
