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
  check.shape("the saved input", pass.x_codes, pass.x.shape);

  call.expect_products(1);
  const QuantizedView x{pass.x_codes, pass.x_scale, casts.operands};
  const QuantizedView weight{call.take_codes(DType::e4m3, pass.weight.shape), pass.weight_scale,
                             casts.operands};
  check.quantized_output("the saved input", x);
  check.quantized_output("the weight", weight);

  // X first: the operation before has just left it in the L2 cache.
  cast(call, pass.x, {x, casts.operand_rule()});
  cast(call, pass.weight, {weight, casts.operand_rule()});
  multiply(call, Operand::of(x), Operand::of(weight), pass.y, {.bias = pass.bias});
}

}  // namespace octavo
