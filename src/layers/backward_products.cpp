#include "layers/backward_products.h"

namespace octavo {
namespace {

/// G or Gᵀ as a first operand, with the scales of the saved operand's rows folded in.
CastTarget folded_into(const QuantizedView& out, const View& saved_scale,
                       const RecipeCasts& casts) {
  const ScaleMap fold = ScaleMap::of(saved_scale, casts.weight).transposed();
  return {out, ScaleRule::for_gradients(casts.gradient_dtype), false,
          casts.folds_scales() ? fold : ScaleMap{}};
}

}  // namespace

BackwardProducts::BackwardProducts(Call& call, const RecipeCasts& casts, const BackwardLayer& layer,
                                   Shape gradient)
    : call_(call), casts_(casts), layer_(layer), gradient_(gradient) {
  if (layer.bias_gradient) {
    call.check().output("the bias's gradient", *layer.bias_gradient, {1, 1, gradient.columns});
  }
  if (layer.weight_gradient) {
    for_weight_ = call.take_operand(casts.gradient_dtype, {1, gradient.columns, gradient.rows},
                                    casts.gradient);
  }
}

void BackwardProducts::take_form_for_input() {
  const Checks& check = call_.check();
  const Shape weight{1, gradient_.columns, layer_.weight.shape.columns};
  check.float_view("weight", layer_.weight);
  check.shape("weight", layer_.weight, weight);
  check.scale("the weight", layer_.weight_scale, weight, casts_.weight);
  for_input_ = call_.take_operand(casts_.gradient_dtype, gradient_, casts_.gradient);
}

CastRequest BackwardProducts::request(const View& x_scale) const {
  CastRequest request;
  if (for_input_) request.add(folded_into(*for_input_, layer_.weight_scale, casts_));
  if (for_weight_) request.add(folded_into(*for_weight_, x_scale, casts_).transposed());
  request.column_sums = layer_.bias_gradient;
  return request;
}

void BackwardProducts::find_input_gradient(const View& out, Store store) const {
  if (!for_input_) return;
  call_.check().output("the input's gradient", out,
                       {1, gradient_.rows, layer_.weight.shape.columns});
  const Call::Scope scope(call_);
  QuantizedView weight = take_transposed(call_, layer_.weight.shape, casts_);
  weight.scale = layer_.weight_scale;
  cast(call_, layer_.weight,
       CastTarget{.out = weight, .rule = casts_.operand_rule(), .scale_is_given = true});
  multiply(call_, Operand::of(*for_input_), second_operand(call_, weight, casts_), out, {}, store);
}

void BackwardProducts::find_weight_gradient(const Operand& x) const {
  if (!for_weight_ || !layer_.weight_gradient) return;
  call_.check().output("the weight's gradient", *layer_.weight_gradient,
                       {1, gradient_.columns, x.codes.shape.rows});
  multiply(call_, Operand::of(*for_weight_), x, *layer_.weight_gradient);
}

QuantizedView take_transposed(Call& call, Shape shape, const RecipeCasts& casts) {
  return call.take_operand(DType::e4m3, {1, shape.columns, shape.rows}, transposed(casts.weight))
      .transposed();
}

Operand second_operand(Call& call, const QuantizedView& saved, const RecipeCasts& casts) {
  return {laid_out_for_gemm(call, saved.data.transposed()),
          casts.folds_scales() ? ScaleMap{} : ScaleMap::of(saved.transposed())};
}

void cast_gradient(const GradientCast& pass, const Context& context) {
  Call call("cast_gradient", context);
  const Checks& check = call.check();
  const RecipeCasts casts = RecipeCasts::of(Recipe::rowwise);
  const auto checked = [&](const QuantizedView& out, const View& gradient,
                           const View& saved_scale) {
    check.quantized_view("a form", out);
    check.shape("a form", out.data, gradient.shape);
    check.scale("a saved operand", saved_scale, gradient.transposed().shape, casts.weight);
    return folded_into(out, saved_scale, casts);
  };
  check.float_view("the gradient", pass.gradient);
  CastRequest request(checked(pass.for_input, pass.gradient, pass.weight_scale));
  request.add(checked(pass.for_weight, pass.gradient.transposed(), pass.x_scale).transposed());
  cast(call, pass.gradient, request);
}

}  // namespace octavo
