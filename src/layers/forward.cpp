// The forward passes of projections and of the gated MLP.
#include <array>

#include "layers/fusion_checks.h"
#include "layers/gated_mlp.h"
#include "layers/projections.h"
#include "layers/recipe_casts.h"
#include "ops/fused_casts.h"
#include "ops/multiply.h"

namespace octavo {
namespace {

void check_layer(const Checks& check, const ForwardLayer& layer, Shape x) {
  check.float_view("weight", layer.weight);
  if (x.columns != layer.weight.shape.columns) {
    check.fail("x has ", x.columns, " features, but weight is ", layer.weight.shape,
               " and so takes ", layer.weight.shape.columns);
  }
  if (layer.bias) check.vector("bias", *layer.bias, layer.weight.shape.rows);
  check.output("the output", layer.y, {1, x.rows, layer.weight.shape.rows});
}

QuantizedView cast_input(Call& call, const ForwardInput& input, const RecipeCasts& casts) {
  const Checks& check = call.check();
  CastRequest request;
  if (!input.saved || !casts.saves_forward_input()) {
    request.add({call.take_operand(DType::e4m3, input.x.shape, casts.input), casts.operand_rule()});
  }
  if (input.saved) {
    const QuantizedView saved{input.saved->codes, input.saved->scale, casts.weight};
    check.shape("the saved input", saved.data, input.x.shape);
    check.quantized_output("the saved input", saved);
    request.add({saved, casts.operand_rule()});
  }
  if (input.norm) {
    cast(call, checked_norm(check, *input.norm, input.x), request);
  } else {
    cast(call, input.x, request);
  }
  return request.targets().front().out;
}

void apply_layer(Call& call, const QuantizedView& x, const ForwardLayer& layer,
                 const RecipeCasts& casts) {
  const Call::Scope scope(call);
  const QuantizedView weight{call.take_codes(DType::e4m3, layer.weight.shape), layer.weight_scale,
                             casts.weight};
  call.check().quantized_output("the weight", weight);
  cast(call, layer.weight, CastTarget{weight, casts.operand_rule()});
  multiply(call, Operand::of(x), Operand::of(weight), layer.y, {.bias = layer.bias});
}

void project(Call& call, const ForwardInput& input, std::span<const ForwardLayer> layers,
             const RecipeCasts& casts) {
  call.check().float_view("x", input.x);
  for (const ForwardLayer& layer : layers) check_layer(call.check(), layer, input.x.shape);
  const Call::Scope scope(call);
  // X first: the operation before has just left it in the L2 cache.
  const QuantizedView x = cast_input(call, input, casts);
  for (const ForwardLayer& layer : layers) apply_layer(call, x, layer, casts);
}

}  // namespace

void project_forward(const ForwardInput& input, std::span<const ForwardLayer> layers, Recipe recipe,
                     const Context& context) {
  Call call("linear", context);
  call.expect_products(static_cast<int>(layers.size()));
  project(call, input, layers, RecipeCasts::of(recipe));
}

void gated_mlp_forward(const GatedMlpForward& pass, Recipe recipe, const Context& context) {
  Call call("linear", context);
  const RecipeCasts casts = RecipeCasts::of(recipe);
  const GatedProduct product{pass.gate.y, pass.up.y, pass.activation};
  check_gated_product(call.check(), product);
  check_layer(call.check(), pass.down, product.gate.shape);

  call.expect_products(3);
  project(call, pass.input, std::array{pass.gate, pass.up}, casts);

  QuantizedView hidden = call.take_operand(DType::e4m3, product.gate.shape, casts.input);
  if (pass.product_scale) hidden.scale = *pass.product_scale;
  call.check().quantized_output("the product", hidden);
  cast(call, product, CastRequest({hidden, casts.operand_rule()}));
  apply_layer(call, hidden, pass.down, casts);
}

}  // namespace octavo
