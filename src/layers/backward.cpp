// The backward passes of projections and of the gated MLP.
//
// The workspace is a stack, so what is needed longest is taken first. Every dX comes before the
// dW of the same input, so until then that dW's memory can serve as workspace.
#include <array>
#include <vector>

#include "layers/backward_input.h"
#include "layers/backward_products.h"
#include "layers/fusion_checks.h"
#include "layers/gated_mlp.h"
#include "ops/fused_casts.h"

namespace octavo {
namespace {

/// Of one layer: dX and dW.
constexpr int kBackwardProducts = 2;

bool needs_gradient(const BackwardLayer& layer) {
  return layer.weight_gradient || layer.bias_gradient ||
         (layer.adapter && layer.adapter->needs_gradient());
}

void read_adapted_gradients(LayerCall& pass, std::span<const BackwardProducts> layers,
                            std::span<const View> gradients, bool needs_input_gradient) {
  const Call::Scope scope(pass);
  AdapterJobs jobs(pass);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    layers[i].adapter().read_gradient(jobs, gradients[i], needs_input_gradient);
  }
  jobs.run();
}

/// Makes the forms of gate's and up's gradients from the product's, and finds all that reads the
/// product or those gradients themselves: down's dW, and the adapters' shares.
void pass_through_gate(LayerCall& pass, const GatedMlpBackward& mlp, const GatedProduct& source,
                       const View& product_scale, const View& product_gradient,
                       const std::array<BackwardProducts, 2>& first, const BackwardProducts& down) {
  const Call::Scope scope(pass);
  const auto& [gate, up] = first;
  GatedGradientRequest request{mlp.product.form, gate.request(), up.request()};
  request.groups = request.product.groups = pass.groups();
  if (const auto& routing = pass.routing()) {
    request.choice_of_row = routing->choice_of_row;
    request.weight_gradient = mlp.choice_weight_gradient;
  }
  const View& like = source.gate;
  if (gate.adapter()) request.first_values = pass.take_values(like.dtype, mlp.product.first.shape);
  if (up.adapter()) request.second_values = pass.take_values(like.dtype, like.shape);
  if (down.adapter().reads_input())
    request.product_values = pass.take_values(like.dtype, like.shape);
  if (mlp.down.weight_gradient) {
    request.product.add(
        target_for_recast(pass, pass.padded_matrix(like.shape.columns), product_scale));
  }
  cast_gated_gradient(pass, source, product_gradient, request);

  for (const CastTarget& product : request.product.targets()) {
    down.find_weight_gradient(second_operand(pass, product.out));
  }
  AdapterJobs jobs(pass);
  gate.adapter().read_gradient(jobs, request.first_values, mlp.input.needs_gradient());
  up.adapter().read_gradient(jobs, request.second_values, mlp.input.needs_gradient());
  if (down.adapter().reads_input())
    down.adapter().find_first_gradient(jobs, jobs.readable(request.product_values));
  jobs.run();
}

GatedProduct checked_saved_product(const LayerCall& pass, const GatedMlpBackward& mlp) {
  const Checks& check = pass.check();
  GatedProduct product = checked_product(check, mlp.product);
  pass.weigh_rows(product, mlp.product.form);
  const Shape hidden = pass.matrix(product.gate.shape.columns);
  check.shape("gate's output", product.gate, hidden);
  if (mlp.choice_weight_gradient) {
    check.output("the routing weights' gradient", *mlp.choice_weight_gradient, {1, 1, hidden.rows});
  }
  return product;
}

/// The scales that down's dW takes of the product: the forward pass's, if that has cast it.
View product_scale_for(LayerCall& pass, const GatedMlpBackward& mlp, const GatedProduct& product) {
  const RecipeCasts& casts = pass.casts();
  const Shape shape = product.gate.shape;
  if (!mlp.down.weight_gradient || !casts.saves_forward_input()) return {};
  if (casts.is_fp8_forward) {
    pass.check().scale("the product", mlp.product_scale, shape, casts.weight);
    return mlp.product_scale;
  }
  const View scale = pass.take_floats(scale_shape(shape, casts.weight));
  const Call::Scope scope(pass);
  const QuantizedView rows{pass.take_codes(DType::e4m3, shape), scale, casts.weight};
  cast(pass, product, CastRequest({rows, casts.operand_rule()}));
  return scale;
}

BackwardLayer up_of(const GatedMlpBackward& mlp) {
  return mlp.product.form == MlpForm::gated ? mlp.up : BackwardLayer{};
}

/// Whether anything needs the product's gradient.
bool passes_down(const GatedMlpBackward& mlp) {
  return mlp.input.needs_gradient() || needs_gradient(mlp.gate) || needs_gradient(up_of(mlp)) ||
         mlp.choice_weight_gradient;
}

BackwardProducts start_down(LayerCall& pass, const GatedMlpBackward& mlp,
                            const View& product_scale) {
  BackwardProducts down(
      pass, mlp.down, mlp.gradient.shape.columns,
      mlp.down.weight_gradient ? TokenFolds::of(pass, product_scale) : TokenFolds{});
  read_adapted_gradients(pass, std::span(&down, 1), std::span(&mlp.gradient, 1), passes_down(mlp));
  return down;
}

/// Finds down's gradients, and goes on through the gate into the forms of `first`.
void differentiate_down(LayerCall& pass, const GatedMlpBackward& mlp, const GatedProduct& product,
                        const std::array<BackwardProducts, 2>& first) {
  const Call::Scope scope(pass);
  const View product_scale = product_scale_for(pass, mlp, product);
  BackwardProducts down = start_down(pass, mlp, product_scale);
  // If only the product is wanted, any matrix of its kind can stand for its gradient.
  const View product_gradient =
      passes_down(mlp) ? pass.take_values(product.gate.dtype, product.gate.shape) : product.gate;
  {
    const Call::Scope form_scope(pass);
    if (passes_down(mlp)) down.take_form_for_input();
    pass.cast_tokens("the gradient", mlp.gradient, down.request());
    down.find_input_gradient(product_gradient, Store::overwrite);
  }
  pass_through_gate(pass, mlp, product, product_scale, product_gradient, first, down);
}

}  // namespace

void project_backward(const BackwardInput& input, std::span<const BackwardLayer> layers,
                      std::span<const View> gradients, Recipe recipe, const Context& context) {
  LayerCall pass(context, recipe, gradients.empty() ? 0 : gradients.front().shape.rows,
                 input.offsets);
  const Checks& check = pass.check();
  if (layers.empty() || layers.size() != gradients.size()) {
    check.fail(layers.size(), " layers came with ", gradients.size(),
               " gradients, but there must be a layer or more, and a gradient for each");
  }
  const WeightGradients weight_gradients(pass, input, layers);

  pass.expect_products(kBackwardProducts * static_cast<int>(layers.size()));
  const TokenFolds tokens = weight_gradients.token_folds();
  std::vector<BackwardProducts> products;
  products.reserve(layers.size());
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const std::int64_t features = gradients[i].shape.columns;
    check.float_view("the gradient", gradients[i], pass.matrix(features));
    products.emplace_back(pass, layers[i], features, tokens);
  }
  read_adapted_gradients(pass, products, gradients, input.needs_gradient());
  {
    const Call::Scope scope(pass, layers.front().weight_gradient);
    InputGradient sum(pass, input);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const Call::Scope layer_scope(pass);
      if (input.needs_gradient()) products[i].take_form_for_input();
      cast(pass, gradients[i], products[i].request());
      sum.add(products[i]);
    }
    sum.finish();
  }
  weight_gradients.find(products);
  find_first_factor_gradients(pass, input, products);
}

void gated_mlp_backward(const GatedMlpBackward& mlp, Recipe recipe, const Context& context) {
  LayerCall pass(context, recipe, mlp.gradient.shape.rows, {}, mlp.choices);
  const BackwardInput& input = mlp.input;
  pass.check().float_view("the gradient", mlp.gradient);
  pass.expect_products(kBackwardProducts * 3);
  const bool reads_product = passes_down(mlp) || mlp.down.weight_gradient ||
                             (mlp.down.adapter && mlp.down.adapter->first_gradient);
  if (!reads_product) {
    return pass.cast_tokens("the gradient", mlp.gradient, start_down(pass, mlp, {}).request());
  }

  const GatedProduct product = checked_saved_product(pass, mlp);
  const BackwardLayer up = up_of(mlp);
  const WeightGradients weight_gradients(pass, input, std::array{mlp.gate, up});
  const TokenFolds tokens = weight_gradients.token_folds();
  const std::int64_t features = mlp.product.first.shape.columns;
  std::array products{BackwardProducts(pass, mlp.gate, features, tokens),
                      BackwardProducts(pass, up, features, tokens)};
  {
    const Call::Scope scope(pass, mlp.gate.weight_gradient);
    if (input.needs_gradient()) {
      products[0].take_form_for_input();
      if (mlp.product.form == MlpForm::gated) products[1].take_form_for_input();
    }
    differentiate_down(pass, mlp, product, products);
    InputGradient sum(pass, input);
    for (const BackwardProducts& layer : products) sum.add(layer);
    sum.finish();
  }
  weight_gradients.find(products);
  find_first_factor_gradients(pass, input, products);
}

}  // namespace octavo
