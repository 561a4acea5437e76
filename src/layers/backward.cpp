// The backward passes of projections and of the gated MLP.
//
// The workspace is a stack, so what is needed longest is taken first. Every dX comes before the
// dW of the same input, whose transpose can then use the room of the forms for dX.
#include <algorithm>
#include <array>
#include <vector>

#include "layers/backward_products.h"
#include "layers/fusion_checks.h"
#include "layers/gated_mlp.h"
#include "ops/fused_casts.h"

namespace octavo {
namespace {

/// The sum of the layers' dX, which then goes back through the norm, or to the tokens.
class InputGradient {
 public:
  InputGradient(Pass& pass, const BackwardInput& input) : pass_(pass), input_(input) {
    if (input.norm) {
      if (pass.groups()) pass.check().fail("experts take no norm");
      sum_ = pass.take_values(input.norm->x.dtype, input.norm->x.shape);
    } else if (input.x_gradient) {
      sum_ = pass.take_rows_for("the input's gradient", *input.x_gradient);
    }
  }

  void add(const BackwardProducts& layer) {
    layer.find_input_gradient(sum_, store_);
    store_ = Store::add;
  }

  void finish() const {
    if (!input_.norm) {
      if (input_.x_gradient) pass_.deliver(sum_, *input_.x_gradient);
      return;
    }
    const auto& [norm, x, weight_gradient] = *input_.norm;
    const Checks& check = pass_.check();
    if (input_.x_gradient) check_fused_matrix(check, "the input's gradient", *input_.x_gradient, x);
    if (weight_gradient) {
      check.output("the norm's gradient", *weight_gradient, {1, 1, x.shape.columns});
    }
    find_norm_gradient(pass_, checked_norm(check, norm, x), sum_, input_.x_gradient,
                       weight_gradient);
  }

 private:
  Pass& pass_;
  const BackwardInput& input_;
  View sum_;
  Store store_ = Store::overwrite;
};

bool needs_weight_gradient(const BackwardLayer& layer) { return layer.weight_gradient.has_value(); }

bool needs_gradient(const BackwardLayer& layer) {
  return layer.weight_gradient || layer.bias_gradient;
}

/// Absent if no dW reads it.
std::optional<QuantizedView> checked_saved_input(const Pass& pass, const SavedInput& saved,
                                                 std::span<const BackwardLayer> layers) {
  if (std::ranges::none_of(layers, needs_weight_gradient)) return std::nullopt;
  const QuantizedView x{saved.codes, saved.scale, pass.casts().weight};
  pass.check().quantized_view("the saved input", x);
  pass.check().shape("the saved input", x.data, pass.input_operand(x.data.shape.columns));
  return x;
}

void find_weight_gradients(Pass& pass, const std::optional<QuantizedView>& x,
                           std::span<const BackwardProducts> layers) {
  if (!x) return;
  const Call::Scope scope(pass);
  const bool lacks_padding = pass.groups() && !pass.input_groups();
  const Operand operand = lacks_padding
                              ? Operand{transposed_and_padded(pass, x->data, pass.groups())}
                              : second_operand(pass, *x);
  for (const BackwardProducts& layer : layers) layer.find_weight_gradient(operand);
}

/// Makes the forms of gate's and up's gradients from the product's, and finds down's dW.
void differentiate_gate(Pass& pass, const GatedMlpBackward& mlp, const View& product_gradient,
                        GatedGradientRequest request, const BackwardProducts& down) {
  const Call::Scope scope(pass);
  const RecipeCasts& casts = pass.casts();
  GatedProduct source = mlp.product;
  request.groups = request.product.groups = pass.groups();
  if (const auto& routing = pass.routing()) {
    source.row_weights = routing->weight_of_row;
    request.choice_of_row = routing->choice_of_row;
    request.weight_gradient = mlp.choice_weight_gradient;
  }
  if (!mlp.down.weight_gradient)
    return cast_gated_gradient(pass, source, product_gradient, request);

  QuantizedView product = take_transposed(pass, pass.padded_matrix(source.gate.shape.columns));
  if (casts.saves_forward_input()) product.scale = mlp.product_scale;
  request.product.add({product, casts.operand_rule(), casts.saves_forward_input()});
  cast_gated_gradient(pass, source, product_gradient, request);
  down.find_weight_gradient(second_operand(pass, product));
}

void check_saved_product(const Pass& pass, const GatedMlpBackward& mlp) {
  const Checks& check = pass.check();
  const Shape hidden = pass.matrix(mlp.product.gate.shape.columns);
  check_gated_product(check, mlp.product);
  check.shape("gate's output", mlp.product.gate, hidden);
  if (mlp.down.weight_gradient && pass.casts().saves_forward_input()) {
    check.scale("the product", mlp.product_scale, hidden, pass.casts().weight);
  }
  if (mlp.choice_weight_gradient) {
    check.output("the routing weights' gradient", *mlp.choice_weight_gradient, {1, 1, hidden.rows});
  }
}

}  // namespace

void project_backward(const BackwardInput& input, std::span<const BackwardLayer> layers,
                      std::span<const View> gradients, Recipe recipe, const Context& context) {
  Pass pass(context, recipe, gradients.empty() ? 0 : gradients.front().shape.rows, input.offsets);
  const Checks& check = pass.check();
  if (layers.empty() || layers.size() != gradients.size()) {
    check.fail(layers.size(), " layers came with ", gradients.size(),
               " gradients, but there must be a layer or more, and a gradient for each");
  }
  const auto x = checked_saved_input(pass, input.saved, layers);

  pass.expect_products(2 * static_cast<int>(layers.size()));
  std::vector<BackwardProducts> products;
  products.reserve(layers.size());
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const std::int64_t features = gradients[i].shape.columns;
    check.float_view("the gradient", gradients[i], pass.matrix(features));
    products.emplace_back(pass, layers[i], features);
  }
  {
    const Call::Scope scope(pass);
    InputGradient sum(pass, input);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const Call::Scope layer_scope(pass);
      if (input.needs_gradient()) products[i].take_form_for_input();
      cast(pass, gradients[i], products[i].request(input.saved.scale));
      sum.add(products[i]);
    }
    sum.finish();
  }
  find_weight_gradients(pass, x, products);
}

void gated_mlp_backward(const GatedMlpBackward& mlp, Recipe recipe, const Context& context) {
  Pass pass(context, recipe, mlp.gradient.shape.rows, {}, mlp.choices);
  const BackwardInput& input = mlp.input;
  const bool has_up = is_gated(mlp.product.activation);
  const BackwardLayer up = has_up ? mlp.up : BackwardLayer{};
  if (mlp.choices && !has_up) pass.check().fail("experts need a gated activation");
  const bool passes_down = input.needs_gradient() || needs_gradient(mlp.gate) ||
                           needs_gradient(up) || mlp.choice_weight_gradient;
  pass.check().float_view("the gradient", mlp.gradient);

  pass.expect_products(6);
  BackwardProducts down(pass, mlp.down, mlp.gradient.shape.columns);
  if (!passes_down && !mlp.down.weight_gradient) {
    return pass.cast_tokens("the gradient", mlp.gradient, down.request({}));
  }
  check_saved_product(pass, mlp);
  const Shape hidden = mlp.product.gate.shape;
  const auto x = checked_saved_input(pass, input.saved, std::array{mlp.gate, up});

  // If only the product is wanted, any matrix of its kind can stand for its gradient.
  const View product_gradient =
      passes_down ? pass.take_values(mlp.product.gate.dtype, hidden) : mlp.product.gate;
  {
    const Call::Scope scope(pass);
    if (passes_down) down.take_form_for_input();
    pass.cast_tokens("the gradient", mlp.gradient, down.request(mlp.product_scale));
    down.find_input_gradient(product_gradient, Store::overwrite);
  }

  std::array products{BackwardProducts(pass, mlp.gate, hidden.columns),
                      BackwardProducts(pass, up, hidden.columns)};
  {
    const Call::Scope scope(pass);
    if (input.needs_gradient()) {
      products[0].take_form_for_input();
      if (has_up) products[1].take_form_for_input();
    }
    differentiate_gate(
        pass, mlp, product_gradient,
        {products[0].request(input.saved.scale), products[1].request(input.saved.scale), {}}, down);
    InputGradient sum(pass, input);
    for (const BackwardProducts& layer : products) sum.add(layer);
    sum.finish();
  }
  find_weight_gradients(pass, x, products);
}

}  // namespace octavo
