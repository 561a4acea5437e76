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

/// The sum of the layers' dX, which then goes back through the norm if there is one.
class InputGradient {
 public:
  InputGradient(Call& call, const BackwardInput& input) : call_(call), input_(input) {
    sum_ = input.norm ? call.take_values(input.norm->x.dtype, input.norm->x.shape)
                      : input.x_gradient.value_or(View{});
  }

  void add(const BackwardProducts& layer) {
    layer.find_input_gradient(sum_, store_);
    store_ = Store::add;
  }

  void finish() const {
    if (!input_.norm) return;
    const auto& [norm, x, weight_gradient] = *input_.norm;
    const Checks& check = call_.check();
    if (input_.x_gradient) check_fused_matrix(check, "the input's gradient", *input_.x_gradient, x);
    if (weight_gradient) {
      check.output("the norm's gradient", *weight_gradient, {1, 1, x.shape.columns});
    }
    find_norm_gradient(call_, checked_norm(check, norm, x), sum_, input_.x_gradient,
                       weight_gradient);
  }

 private:
  Call& call_;
  const BackwardInput& input_;
  View sum_;
  Store store_ = Store::overwrite;
};

bool needs_weight_gradient(const BackwardLayer& layer) { return layer.weight_gradient.has_value(); }

bool needs_gradient(const BackwardLayer& layer) {
  return layer.weight_gradient || layer.bias_gradient;
}

/// Absent if no dW reads it.
std::optional<QuantizedView> checked_saved_input(const Checks& check, const SavedInput& saved,
                                                 std::span<const BackwardLayer> layers,
                                                 std::int64_t tokens, const RecipeCasts& casts) {
  if (std::ranges::none_of(layers, needs_weight_gradient)) return std::nullopt;
  const QuantizedView x{saved.codes, saved.scale, casts.weight};
  check.quantized_view("the saved input", x);
  check.shape("the saved input", x.data, {1, tokens, x.data.shape.columns});
  return x;
}

void find_weight_gradients(Call& call, const std::optional<QuantizedView>& x,
                           std::span<const BackwardProducts> layers, const RecipeCasts& casts) {
  if (!x) return;
  const Call::Scope scope(call);
  const Operand operand = second_operand(call, *x, casts);
  for (const BackwardProducts& layer : layers) layer.find_weight_gradient(operand);
}

/// Makes the forms of gate's and up's gradients from the product's, and finds down's dW.
void differentiate_gate(Call& call, const GatedMlpBackward& pass, const View& product_gradient,
                        GatedGradientRequest request, const BackwardProducts& down,
                        const RecipeCasts& casts) {
  const Call::Scope scope(call);
  std::optional<QuantizedView> product;
  if (pass.down.weight_gradient) {
    product = take_transposed(call, product_gradient.shape, casts);
    if (casts.saves_forward_input()) product->scale = pass.product_scale;
    request.product.add({*product, casts.operand_rule(), casts.saves_forward_input()});
  }
  cast_gated_gradient(call, pass.product, product_gradient, request);
  find_weight_gradients(call, product, std::span(&down, 1), casts);
}

}  // namespace

void project_backward(const BackwardInput& input, std::span<const BackwardLayer> layers,
                      std::span<const View> gradients, Recipe recipe, const Context& context) {
  Call call("linear", context);
  const Checks& check = call.check();
  const RecipeCasts casts = RecipeCasts::of(recipe);
  if (layers.empty() || layers.size() != gradients.size()) {
    check.fail(layers.size(), " layers came with ", gradients.size(),
               " gradients, but there must be a layer or more, and a gradient for each");
  }
  const std::int64_t tokens = gradients.front().shape.rows;
  const auto x = checked_saved_input(check, input.saved, layers, tokens, casts);

  call.expect_products(2 * static_cast<int>(layers.size()));
  std::vector<BackwardProducts> products;
  products.reserve(layers.size());
  for (std::size_t i = 0; i < layers.size(); ++i) {
    check.float_view("the gradient", gradients[i]);
    check.shape("the gradient", gradients[i], {1, tokens, gradients[i].shape.columns});
    products.emplace_back(call, casts, layers[i], gradients[i].shape);
  }
  {
    const Call::Scope scope(call);
    InputGradient sum(call, input);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const Call::Scope layer_scope(call);
      if (input.needs_gradient()) products[i].take_form_for_input();
      cast(call, gradients[i], products[i].request(input.saved.scale));
      sum.add(products[i]);
    }
    sum.finish();
  }
  find_weight_gradients(call, x, products, casts);
}

void gated_mlp_backward(const GatedMlpBackward& pass, Recipe recipe, const Context& context) {
  Call call("linear", context);
  const Checks& check = call.check();
  const RecipeCasts casts = RecipeCasts::of(recipe);
  const BackwardInput& input = pass.input;
  const bool passes_down =
      input.needs_gradient() || needs_gradient(pass.gate) || needs_gradient(pass.up);
  check.float_view("the gradient", pass.gradient);

  call.expect_products(6);
  BackwardProducts down(call, casts, pass.down, pass.gradient.shape);
  if (!passes_down && !pass.down.weight_gradient)
    return cast(call, pass.gradient, down.request({}));

  const Shape hidden = pass.product.gate.shape;
  check_gated_product(check, pass.product);
  check.shape("gate's output", pass.product.gate, {1, pass.gradient.shape.rows, hidden.columns});
  if (pass.down.weight_gradient && casts.saves_forward_input()) {
    check.scale("the product", pass.product_scale, hidden, casts.weight);
  }
  const auto x =
      checked_saved_input(check, input.saved, std::array{pass.gate, pass.up}, hidden.rows, casts);

  // If only the product is wanted, any matrix of its kind can stand for its gradient.
  const View product_gradient =
      passes_down ? call.take_values(pass.product.gate.dtype, hidden) : pass.product.up;
  {
    const Call::Scope scope(call);
    if (passes_down) down.take_form_for_input();
    cast(call, pass.gradient, down.request(pass.product_scale));
    down.find_input_gradient(product_gradient, Store::overwrite);
  }

  std::array products{BackwardProducts(call, casts, pass.gate, hidden),
                      BackwardProducts(call, casts, pass.up, hidden)};
  {
    const Call::Scope scope(call);
    if (input.needs_gradient()) {
      for (BackwardProducts& layer : products) layer.take_form_for_input();
    }
    differentiate_gate(
        call, pass, product_gradient,
        {products[0].request(input.saved.scale), products[1].request(input.saved.scale), {}}, down,
        casts);
    InputGradient sum(call, input);
    for (const BackwardProducts& layer : products) sum.add(layer);
    sum.finish();
  }
  find_weight_gradients(call, x, products, casts);
}

}  // namespace octavo
