// The backward passes of projections and of the gated MLP.
//
// The workspace is a stack, so what is needed longest is taken first. Every dX comes before the
// dW of the same input, whose transposed codes can then use the room of the forms for dX.
#include <algorithm>
#include <array>
#include <vector>

#include "layers/backward_products.h"
#include "layers/fusion_checks.h"
#include "layers/gated_mlp.h"
#include "ops/convert.h"
#include "ops/fused_casts.h"

namespace octavo {
namespace {

/// At most, of one layer: two of its own, and three of its adapter's.
constexpr int kBackwardProducts = 5;

/// The sum of the layers' dX, which then goes back through the norm, or to the tokens.
class InputGradient {
 public:
  InputGradient(LayerCall& pass, const BackwardInput& input) : pass_(pass), input_(input) {
    if (input.norm && input.needs_gradient()) {
      if (pass.groups()) pass.check().fail("experts take no norm");
      sum_ = pass.take_values(input.x.dtype, input.x.shape);
    } else if (input.x_gradient) {
      sum_ = pass.take_rows_for("the input's gradient", *input.x_gradient);
    }
  }

  void add(const BackwardProducts& layer) {
    layer.find_input_gradient(sum_, store_);
    store_ = Store::add;
  }

  void finish() const {
    if (input_.norm && input_.needs_gradient()) {
      const auto& [norm, weight_gradient, bias_gradient, skip_gradient] = *input_.norm;
      differentiate_norm(pass_, input_.x, norm, {.gradient = sum_, .skip = skip_gradient},
                         {input_.x_gradient, weight_gradient, bias_gradient});
    } else if (input_.x_gradient) {
      pass_.deliver(sum_, *input_.x_gradient);
    }
  }

 private:
  LayerCall& pass_;
  const BackwardInput& input_;
  View sum_;
  Store store_ = Store::overwrite;
};

bool needs_weight_gradient(const BackwardLayer& layer) { return layer.weight_gradient.has_value(); }

bool needs_gradient(const BackwardLayer& layer) {
  return layer.weight_gradient || layer.bias_gradient ||
         (layer.adapter && layer.adapter->needs_gradient());
}

/// The gradients of the adapters' first factors, from an X that is computed again.
void find_first_factor_gradients(LayerCall& pass, const BackwardInput& input,
                                 std::span<const BackwardProducts> layers) {
  const auto reads_input = [](const BackwardProducts& each) {
    return each.adapter().reads_input();
  };
  if (std::ranges::none_of(layers, reads_input)) return;
  const Call::Scope scope(pass);
  pass.check().float_view("x", input.x, pass.matrix(input.x.shape.columns));
  const DType dtype = half_precision_for(input.x.dtype);
  const View x =
      input.norm ? pass.take_values(dtype, input.x.shape) : in_half_precision(pass, input.x, dtype);
  if (input.norm) {
    Norm norm = input.norm->norm;
    // The job writes statistics, and the saved ones aren't this pass's to write.
    norm.statistics = pass.take_floats(norm.statistics.shape);
    normalize(pass, checked_norm(pass.check(), norm, input.x), {}, 1, x);
  }
  std::optional<View> transposed;
  for (const BackwardProducts& layer : layers) layer.adapter().find_first_gradient(x, transposed);
}

/// The form that a dW reads of an input whose codes weren't saved. The forward pass's scales serve
/// again, unless this form has its own.
CastTarget target_for_recast(LayerCall& pass, Shape shape, const View& saved_scale) {
  const RecipeCasts& casts = pass.casts();
  QuantizedView out = take_transposed(pass, shape);
  if (casts.saves_forward_input()) out.scale = saved_scale;
  return {out, casts.operand_rule(), casts.saves_forward_input()};
}

/// X as the second operand of the layers' dW. It does nothing if they have none.
class WeightGradients {
 public:
  WeightGradients(LayerCall& pass, const BackwardInput& input,
                  std::span<const BackwardLayer> layers)
      : pass_(pass), input_(input), is_needed_(std::ranges::any_of(layers, needs_weight_gradient)) {
    if (!is_needed_) return;
    const Checks& check = pass.check();
    const auto& [codes, scale] = input.saved;
    if (codes) {
      check.quantized_view("the saved input", {*codes, scale, pass.casts().weight});
      check.shape("the saved input", *codes, pass.input_operand(codes->shape.columns));
      return;
    }
    if (pass.groups()) check.fail("experts need the saved codes of their input");
    check.float_view("x", input.x, pass.matrix(input.x.shape.columns));
    if (pass.casts().saves_forward_input()) {
      check.scale("the saved input", scale, input.x.shape, pass.casts().weight);
    }
  }

  TokenFolds token_folds() const {
    return is_needed_ ? TokenFolds::of(pass_, input_.saved.scale) : TokenFolds{};
  }

  void find(std::span<const BackwardProducts> layers) const {
    if (!is_needed_) return;
    const Call::Scope scope(pass_);
    const Operand x = operand();
    for (const BackwardProducts& layer : layers) layer.find_weight_gradient(x);
  }

 private:
  Operand operand() const {
    const auto& [codes, scale] = input_.saved;
    if (!codes) return second_operand(pass_, cast_again());
    const bool lacks_padding = pass_.groups() && !pass_.input_groups();
    if (lacks_padding) return {transposed_and_padded(pass_, *codes, pass_.groups())};
    return second_operand(pass_, {*codes, scale, pass_.casts().weight});
  }

  QuantizedView cast_again() const {
    const Shape shape = input_.x.shape;
    const View& saved = input_.saved.scale;
    const CastTarget target = pass_.casts().weight == Granularity::tensor
                                  ? CastTarget{.out = take_transposed(pass_, shape),
                                               .rule = pass_.casts().operand_rule(),
                                               .amax = ScaleMap::of(saved, Granularity::tensor),
                                               .amax_is_given = true}
                                  : target_for_recast(pass_, shape, saved);
    if (input_.norm) {
      recast(pass_, checked_norm(pass_.check(), input_.norm->norm, input_.x), target);
    } else {
      cast(pass_, input_.x, target);
    }
    return target.out;
  }

  LayerCall& pass_;
  const BackwardInput& input_;
  bool is_needed_;
};

/// Makes the forms of gate's and up's gradients from the product's, and finds all that reads the
/// product or those gradients themselves: down's dW, and the adapters' shares.
void differentiate_gate(LayerCall& pass, const GatedMlpBackward& mlp, const GatedProduct& source,
                        const View& product_scale, const View& product_gradient,
                        const std::array<BackwardProducts, 2>& first,
                        const BackwardProducts& down) {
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
  gate.adapter().read_gradient(request.first_values, mlp.input.needs_gradient());
  up.adapter().read_gradient(request.second_values, mlp.input.needs_gradient());
  std::optional<View> transposed;
  down.adapter().find_first_gradient(request.product_values, transposed);
}

GatedProduct checked_saved_product(const LayerCall& pass, const GatedMlpBackward& mlp) {
  const Checks& check = pass.check();
  GatedProduct product = checked_product(check, mlp.product);
  if (const auto& routing = pass.routing()) product.row_weights = routing->weight_of_row;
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
  {
    const Call::Scope scope(pass);
    InputGradient sum(pass, input);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const Call::Scope layer_scope(pass);
      if (input.needs_gradient()) products[i].take_form_for_input();
      cast(pass, gradients[i], products[i].request());
      products[i].adapter().read_gradient(gradients[i], input.needs_gradient());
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
  const bool has_up = mlp.product.form == MlpForm::gated;
  const BackwardLayer up = has_up ? mlp.up : BackwardLayer{};
  if (mlp.choices && !has_up) pass.check().fail("experts must be gated");
  const bool passes_down = input.needs_gradient() || needs_gradient(mlp.gate) ||
                           needs_gradient(up) || mlp.choice_weight_gradient;
  pass.check().float_view("the gradient", mlp.gradient);

  pass.expect_products(kBackwardProducts * 3);
  const bool reads_product = passes_down || mlp.down.weight_gradient ||
                             (mlp.down.adapter && mlp.down.adapter->first_gradient);
  const GatedProduct product = reads_product ? checked_saved_product(pass, mlp) : GatedProduct{};
  const View product_scale = product_scale_for(pass, mlp, product);
  BackwardProducts down(
      pass, mlp.down, mlp.gradient.shape.columns,
      mlp.down.weight_gradient ? TokenFolds::of(pass, product_scale) : TokenFolds{});
  down.adapter().read_gradient(mlp.gradient, passes_down);
  if (!reads_product) return pass.cast_tokens("the gradient", mlp.gradient, down.request());
  const WeightGradients weight_gradients(pass, input, std::array{mlp.gate, up});

  // If only the product is wanted, any matrix of its kind can stand for its gradient.
  const View product_gradient =
      passes_down ? pass.take_values(product.gate.dtype, product.gate.shape) : product.gate;
  {
    const Call::Scope scope(pass);
    if (passes_down) down.take_form_for_input();
    pass.cast_tokens("the gradient", mlp.gradient, down.request());
    down.find_input_gradient(product_gradient, Store::overwrite);
  }

  const TokenFolds tokens = weight_gradients.token_folds();
  const std::int64_t features = mlp.product.first.shape.columns;
  std::array products{BackwardProducts(pass, mlp.gate, features, tokens),
                      BackwardProducts(pass, up, features, tokens)};
  {
    const Call::Scope scope(pass);
    if (input.needs_gradient()) {
      products[0].take_form_for_input();
      if (has_up) products[1].take_form_for_input();
    }
    differentiate_gate(pass, mlp, product, product_scale, product_gradient, products, down);
    InputGradient sum(pass, input);
    for (const BackwardProducts& layer : products) sum.add(layer);
    sum.finish();
  }
  weight_gradients.find(products);
  find_first_factor_gradients(pass, input, products);
}

}  // namespace octavo
