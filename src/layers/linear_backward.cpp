// Both backward products have one form. With the saved operand S (W or X) and its scales s:
//
//   dX = cast(G  · sᵀ) Wq        summed over N
//   dW = cast(Gᵀ · sᵀ) Xq        summed over M
//
// One read of G makes both first operands and the bias gradient.
#include <array>

#include "layers/linear.h"
#include "layers/recipe_casts.h"
#include "ops/cast.h"
#include "ops/multiply.h"

namespace octavo {
namespace {

/// G or Gᵀ as a first operand, with the scales of the saved operand's rows folded in.
CastTarget folded_into(const QuantizedView& out, const View& saved_scale,
                       const RecipeCasts& casts) {
  const ScaleMap fold = ScaleMap::of(saved_scale, casts.weight).transposed();
  return {out, ScaleRule::for_gradients(casts.gradient_dtype), false,
          casts.folds_scales() ? fold : ScaleMap{}};
}

CastTarget first_operand(Call& call, Shape shape, const View& saved_scale,
                         const RecipeCasts& casts) {
  return folded_into(call.take_operand(casts.gradient_dtype, shape, casts.gradient), saved_scale,
                     casts);
}

Operand second_operand(const QuantizedView& saved, const RecipeCasts& casts) {
  return casts.folds_scales() ? Operand{saved.data.transposed()} : Operand::of(saved.transposed());
}

void check_arguments(const Checks& check, const LinearBackward& pass, const RecipeCasts& casts) {
  const auto [batches, m, n] = pass.gradient.shape;
  check.float_view("the gradient", pass.gradient);
  if (pass.input) {
    const std::int64_t k = pass.input->weight.shape.columns;
    check.float_view("weight", pass.input->weight);
    check.shape("weight", pass.input->weight, {batches, n, k});
    check.output("the input's gradient", pass.input->out, {1, m, k});
  }
  if (pass.weight) {
    const std::int64_t k = pass.weight->x_codes.shape.columns;
    check.quantized_view("the saved input",
                         {pass.weight->x_codes, pass.weight->x_scale, casts.weight});
    check.shape("the saved input", pass.weight->x_codes, {batches, m, k});
    check.output("the weight's gradient", pass.weight->out, {1, n, k});
  }
  if (pass.bias) check.output("the bias's gradient", *pass.bias, {1, 1, n});
}

void find_input_gradient(Call& call, const QuantizedView& gradient, const InputGradient& input,
                         const RecipeCasts& casts) {
  const Call::Scope scope(call);
  const View codes = call.take_codes(DType::e4m3, input.weight.transposed().shape).transposed();
  const QuantizedView weight{codes, input.weight_scale, casts.weight};
  call.check().quantized_view("the weight", weight);
  cast(call, input.weight, {.out = weight, .rule = casts.operand_rule(), .scale_is_given = true});
  multiply(call, Operand::of(gradient), second_operand(weight, casts), input.out);
}

}  // namespace

void cast_gradient(const GradientCast& pass, const Context& context) {
  Call call("cast_gradient", context);
  const Checks& check = call.check();
  const RecipeCasts casts = RecipeCasts::of(Recipe::rowwise);
  const auto checked = [&](const QuantizedView& out, const View& gradient,
                           const View& saved_scale) {
    check.quantized_view("a form", out);
    check.shape("a form", out.data, gradient.shape);
    check.quantized_view("a saved operand", {out.data.transposed(), saved_scale, casts.weight});
    return folded_into(out, saved_scale, casts);
  };
  check.float_view("the gradient", pass.gradient);
  const std::array forms{
      checked(pass.for_input, pass.gradient, pass.weight_scale),
      checked(pass.for_weight, pass.gradient.transposed(), pass.x_scale).transposed()};
  cast(call, pass.gradient, forms);
}

void linear_backward(const LinearBackward& pass, Recipe recipe, const Context& context) {
  Call call("linear", context);
  const RecipeCasts casts = RecipeCasts::of(recipe);
  check_arguments(call.check(), pass, casts);

  call.expect_products(2);
  std::array<CastTarget, 2> forms;
  std::size_t form_count = 0;
  if (pass.input) {
    forms.at(form_count++) =
        first_operand(call, pass.gradient.shape, pass.input->weight_scale, casts);
  }
  if (pass.weight) {
    forms.at(form_count++) =
        first_operand(call, pass.gradient.transposed().shape, pass.weight->x_scale, casts)
            .transposed();
  }
  cast(call, pass.gradient, std::span(forms.data(), form_count), pass.bias);

  if (pass.input) find_input_gradient(call, forms[0].out, *pass.input, casts);
  if (pass.weight) {
    const QuantizedView x{pass.weight->x_codes, pass.weight->x_scale, casts.weight};
    multiply(call, Operand::of(forms.at(form_count - 1).out.transposed()), second_operand(x, casts),
             pass.weight->out);
  }
}

}  // namespace octavo
