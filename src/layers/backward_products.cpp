#include "layers/backward_products.h"

#include "layers/fusion_checks.h"

namespace octavo {

CastTarget folded_into(const QuantizedView& out, const View& saved_scale, const RecipeCasts& casts,
                       float gain) {
  const ScaleMap fold = ScaleMap::of(saved_scale, casts.weight).transposed();
  ScaleRule rule = ScaleRule::for_layers(casts.gradient_dtype);
  rule.gain = gain;
  return {out, rule, false, casts.folds_scales() ? fold : ScaleMap{}};
}

TokenFolds TokenFolds::of(LayerCall& pass, const View& saved_scale) {
  const std::int64_t tokens = saved_scale.shape.rows;
  if (!pass.casts().folds_scales() || tokens == 0) return {saved_scale, {}};
  const std::int64_t tiles = ceil_div(pass.groups().padded(saved_scale.shape).rows, kTileLength);
  const TokenFolds found{pass.take_floats(saved_scale.shape),
                         {tiles, pass.take_array<std::uint32_t>(tiles * Outliers::kMasksPerTile),
                          pass.take_array<float>(tiles * kTileLength)}};
  pass.run(&Backend::find_outliers,
           FindOutliersJob{ScaleMap::of(saved_scale, Granularity::row), tokens, pass.groups(),
                           static_cast<float*>(found.folds.data), found.outliers});
  return found;
}

void TokenFolds::find_weight_gradient(LayerCall& pass, const QuantizedView& form, const Operand& x,
                                      const View& out, Store store) const {
  const Operand gradient = Operand::of(form);
  multiply(pass, gradient, x, out, {}, store, {Ragged::k, pass.groups()});
  if (!outliers || out.shape.elements() == 0) return;
  pass.run(&Backend::add_outliers, AddOutliersJob{gradient.codes, x.codes, gradient.scales,
                                                  x.scales, out, pass.groups(), outliers});
}

BackwardProducts::BackwardProducts(LayerCall& pass, const BackwardLayer& layer,
                                   std::int64_t features, const TokenFolds& tokens)
    : pass_(pass),
      layer_(layer),
      features_(features),
      tokens_(tokens),
      adapter_(pass, layer.adapter, layer.multiplier) {
  if (layer.adapter) {
    check_adapter(pass.check(), *layer.adapter, pass.matrix(features),
                  layer.adapter->first.shape.columns);
  }
  if (layer.bias_gradient) {
    pass.check().output("the bias's gradient", *layer.bias_gradient, pass.stack_of(1, features));
  }
  if (layer.weight_gradient) {
    for_weight_ =
        pass.take_operand(pass.casts().gradient_dtype,
                          {1, features, pass.padded_matrix(features).rows}, pass.casts().gradient);
  }
}

void BackwardProducts::take_form_for_input() {
  const Checks& check = pass_.check();
  const RecipeCasts& casts = pass_.casts();
  const Shape weight = pass_.stack_of(features_, layer_.weight.shape.columns);
  check.shape("weight", layer_.weight, weight);
  if (layer_.adapter)
    check_adapter(check, *layer_.adapter, pass_.matrix(features_), weight.columns);
  if (is_fp8(layer_.weight.dtype)) {
    weight_ = pass_.given_weight(layer_.weight, layer_.weight_scale);
  } else {
    check.float_view("weight", layer_.weight);
    if (!casts.is_fp8_forward) weight_ = cast_transposed(pass_, layer_.weight);
  }
  weight_scale_ = weight_ ? weight_->scale : layer_.weight_scale;
  check.scale("the weight", weight_scale_, weight, casts.weight);
  for_input_ =
      pass_.take_operand(casts.gradient_dtype, pass_.padded_matrix(features_), casts.gradient);
}

CastRequest BackwardProducts::request() const {
  const float gain = layer_.multiplier;
  CastRequest request;
  if (for_input_) {
    CastTarget target = folded_into(*for_input_, weight_scale_, pass_.casts(), gain);
    target.folds_powers_of_two = !target.fold || !is_fp8(layer_.weight.dtype);
    request.add(target);
  }
  if (for_weight_) {
    request.add(folded_into(*for_weight_, tokens_.folds, pass_.casts(), gain).transposed());
  }
  request.column_sums = layer_.bias_gradient;
  request.column_sum_gain = gain;
  request.groups = pass_.groups();
  return request;
}

QuantizedView BackwardProducts::weight_in_fp8() const {
  if (weight_) return *weight_;
  QuantizedView weight = take_transposed(pass_, layer_.weight.shape);
  weight.scale = weight_scale_;
  cast(pass_, layer_.weight,
       CastTarget{.out = weight, .rule = pass_.casts().operand_rule(), .scale_is_given = true});
  return weight;
}

void BackwardProducts::find_input_gradient(const View& out, Store store) const {
  if (!for_input_) return;
  pass_.check().output("the input's gradient", out, pass_.matrix(layer_.weight.shape.columns));
  const Call::Scope scope(pass_);
  Fusions fusions{.low_rank = adapter_.input_term()};
  // A fused epilogue can't add to its output, but it can read that as a residual.
  if (adapter_ && store == Store::add) {
    check_aligned_matrix(pass_.check(), "the input's gradient", out, out.shape);
    fusions.residual = out;
    store = Store::overwrite;
  }
  multiply(pass_, Operand::of(*for_input_), second_operand(pass_, weight_in_fp8()), out, {}, store,
           {Ragged::padded_rows, pass_.groups()}, fusions);
}

void BackwardProducts::find_weight_gradient(const Operand& x) const {
  if (!for_weight_ || !layer_.weight_gradient) return;
  const View& out = *layer_.weight_gradient;
  pass_.check().product_output("the weight's gradient", out,
                               pass_.stack_of(features_, x.codes.shape.rows));
  tokens_.find_weight_gradient(pass_, *for_weight_, x, out, Store::overwrite);
}

QuantizedView take_transposed(LayerCall& pass, Shape shape) {
  return pass
      .take_operand(DType::e4m3, {shape.batches, shape.columns, shape.rows},
                    transposed(pass.casts().weight))
      .transposed();
}

QuantizedView cast_transposed(LayerCall& pass, const View& operand) {
  const QuantizedView out = take_transposed(pass, operand.shape);
  cast(pass, operand, CastTarget{out, pass.casts().operand_rule()});
  return out;
}

Operand second_operand(LayerCall& pass, const QuantizedView& saved) {
  return {laid_out_for_gemm(pass, saved.data.transposed()),
          pass.casts().folds_scales() ? ScaleMap{} : ScaleMap::of(saved.transposed())};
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
