// A pass takes its tensors in tuples, which _core.pyi spells out.
#include "bindings/layers.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "bindings/tensors.h"
#include "layers/gated_mlp.h"
#include "layers/projections.h"
#include "layers/sparse_mlp.h"
#include "plan/row_cast_plan.h"
#include "plan/sparse_matrix.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;
using nb::literals::operator""_a;

/// Room for what each layer has one of.
template <typename Item>
class PerLayer {
 public:
  template <typename Read>
  PerLayer(const nb::tuple& tuple, const Read& read) {
    for (const handle item : tuple) items_.at(count_++) = read(item);
  }

  std::span<const Item> items() const { return {items_.data(), count_}; }

 private:
  std::array<Item, kMostProjections> items_;
  std::size_t count_ = 0;
};

/// Reads the tuples of one pass.
class PassTensors : public Tensors {
 public:
  PassTensors(std::string_view operation, Recipe recipe) : Tensors(operation), recipe_(recipe) {}

  ForwardInput forward_input(handle tuple, handle offsets = nb::none()) {
    const auto [x, x_codes, x_scale, norm, frozen] = unpack<5>(tuple);
    ForwardInput input{matrix("x", x), {}, {}};
    if (!offsets.is_none()) input.offsets = indices("offsets", offsets);
    if (!norm.is_none()) input.norm = read_norm(norm);
    if (!x_codes.is_none()) input.saved = saved_input(x_codes, x_scale);
    if (!frozen.is_none()) {
      const auto [amax_limit, given_scale] = unpack<2>(frozen);
      input.frozen = {nb::cast<float>(amax_limit), optional_stack("input_scale", given_scale)};
    }
    return input;
  }

  ForwardLayer forward_layer(handle tuple) {
    const auto [weight, bias, y, weight_scale] = unpack<4>(tuple);
    if (weight.is_none()) return {};
    const View values = stack("weight", weight);
    return {values, optional_vectors("bias", bias),
            optional_matrix("the output", y).value_or(View{}),
            scale_of(values, "the weight's scale", weight_scale)};
  }

  BackwardInput backward_input(handle tuple, handle offsets = nb::none()) {
    const auto [x_gradient, x_codes, x_scale, normalized] = unpack<4>(tuple);
    BackwardInput input{optional_matrix("the input's gradient", x_gradient), {}, {}};
    if (!offsets.is_none()) input.offsets = indices("offsets", offsets);
    if (!normalized.is_none()) {
      const auto [norm, x, weight_gradient] = unpack<3>(normalized);
      input.norm = {read_norm(norm), matrix("x", x),
                    optional_matrix("the norm's gradient", weight_gradient)};
    }
    if (!x_codes.is_none()) input.saved = saved_input(x_codes, x_scale);
    return input;
  }

  BackwardLayer backward_layer(handle tuple) {
    const auto [weight, weight_scale, weight_gradient, bias_gradient] = unpack<4>(tuple);
    BackwardLayer layer{{},
                        {},
                        optional_stack("the weight's gradient", weight_gradient),
                        optional_vectors("the bias's gradient", bias_gradient)};
    if (!weight.is_none()) {
      layer.weight = stack("weight", weight);
      layer.weight_scale = scale_of(layer.weight, "the weight's scale", weight_scale);
    }
    return layer;
  }

  std::optional<Choices> choices(handle tuple) {
    if (tuple.is_none()) return std::nullopt;
    const auto [experts, weights, per_token, expert_count] = unpack<4>(tuple);
    return Choices{indices("indices", experts), matrix("weights", weights),
                   nb::cast<std::int64_t>(per_token), nb::cast<std::int64_t>(expert_count)};
  }

  /// Its codes come with the padding of their rows.
  SparseView activation(handle tuple) {
    if (tuple.is_none()) return {};
    SparseView view = sparse(tuple);
    const Shape kept = SparseMatrix::kept_shape({.columns = view.columns});
    view.data.shape.columns = std::min(view.data.shape.columns, kept.columns);
    return view;
  }

 private:
  /// A stack with a matrix for each of the tensor's rows.
  std::optional<View> optional_vectors(std::string_view name, handle tensor) {
    if (tensor.is_none()) return std::nullopt;
    const auto [data, dtype, shape, strides] = matrix(name, tensor);
    return View{data, dtype, {shape.rows, 1, shape.columns}, {strides.row, 0, strides.column}};
  }

  Norm read_norm(handle tuple) {
    const auto [weight, epsilon, weight_offset, inverse_rms] = unpack<4>(tuple);
    return {matrix("the norm's weight", weight), nb::cast<float>(epsilon),
            nb::cast<float>(weight_offset), matrix("the norm's statistics", inverse_rms)};
  }

  SavedInput saved_input(handle codes, handle scale) {
    const View data = matrix("the saved input", codes);
    return {data, scale_of(data, "the input's scale", scale)};
  }

  /// Scales by block may come with a spare row.
  View scale_of(const View& operand, std::string_view name, handle tensor) {
    View scale = optional_stack(name, tensor).value_or(View{});
    if (recipe_ == Recipe::blockwise) {
      const Shape needed = scale_shape(operand.shape, Granularity::block);
      scale.shape.rows = std::min(scale.shape.rows, needed.rows);
    }
    return scale;
  }

  Recipe recipe_;
};

void run_project_forward(handle host, Recipe recipe, handle input, const nb::tuple& layers,
                         handle offsets) {
  PassTensors pass(offsets.is_none() ? "linear" : "grouped_linear", recipe);
  const ForwardInput source = pass.forward_input(input, offsets);
  const PerLayer<ForwardLayer> each(layers, [&](handle item) { return pass.forward_layer(item); });
  pass.run(host,
           [&](const Context& context) { project_forward(source, each.items(), recipe, context); });
}

void run_project_backward(handle host, Recipe recipe, handle input, const nb::tuple& layers,
                          const nb::tuple& gradients, handle offsets) {
  PassTensors pass(offsets.is_none() ? "linear" : "grouped_linear", recipe);
  const PerLayer<View> incoming(gradients,
                                [&](handle item) { return pass.matrix("the gradient", item); });
  const BackwardInput source = pass.backward_input(input, offsets);
  const PerLayer<BackwardLayer> each(layers,
                                     [&](handle item) { return pass.backward_layer(item); });
  pass.run(host, [&](const Context& context) {
    project_backward(source, each.items(), incoming.items(), recipe, context);
  });
}

void run_gated_mlp_forward(handle host, Recipe recipe, handle input, handle layers, handle product,
                           handle choices, handle counts) {
  PassTensors pass(choices.is_none() ? "linear" : "experts", recipe);
  const auto [gate, up, down] = unpack<3>(layers);
  const auto [activation, scale] = unpack<2>(product);
  const GatedMlpForward mlp{pass.forward_input(input),
                            pass.forward_layer(gate),
                            pass.forward_layer(up),
                            pass.forward_layer(down),
                            nb::cast<Activation>(activation),
                            pass.optional_matrix("the product's scale", scale),
                            pass.choices(choices),
                            pass.optional_matrix("the counts", counts)};
  pass.run(host, [&](const Context& context) { gated_mlp_forward(mlp, recipe, context); });
}

void run_gated_mlp_backward(handle host, Recipe recipe, handle input, handle layers, handle product,
                            handle gradient, handle choices, handle choice_weight_gradient) {
  PassTensors pass(choices.is_none() ? "linear" : "experts", recipe);
  const auto [gate, up, down] = unpack<3>(layers);
  const auto [activation, scale, gate_output, up_output] = unpack<4>(product);
  const View incoming = pass.matrix("the gradient", gradient);
  const GatedMlpBackward mlp{
      pass.backward_input(input),
      pass.backward_layer(gate),
      pass.backward_layer(up),
      pass.backward_layer(down),
      incoming,
      {pass.optional_matrix("gate's output", gate_output).value_or(View{}),
       pass.optional_matrix("up's output", up_output).value_or(View{}),
       nb::cast<Activation>(activation)},
      pass.optional_matrix("the product's scale", scale).value_or(View{}),
      pass.choices(choices),
      pass.optional_matrix("the gradient of weights", choice_weight_gradient)};
  pass.run(host, [&](const Context& context) { gated_mlp_backward(mlp, recipe, context); });
}

void run_sparse_mlp_forward(handle host, handle input, handle layers, handle activation,
                            handle counts) {
  PassTensors pass("nn.SparseMLP", Recipe::rowwise);
  const auto [up, down] = unpack<2>(layers);
  SparseMlpForward mlp{pass.forward_input(input), pass.forward_layer(up), pass.forward_layer(down),
                       pass.activation(activation), pass.matrix("the counts", counts)};
  mlp.up.y.dtype = mlp.down.y.dtype;
  pass.run(host, [&](const Context& context) { sparse_mlp_forward(mlp, context); });
}

void run_sparse_mlp_backward(handle host, handle input, handle layers, handle activation,
                             handle gradient) {
  PassTensors pass("nn.SparseMLP", Recipe::rowwise);
  const auto [up, down] = unpack<2>(layers);
  const View incoming = pass.matrix("the gradient", gradient);
  const SparseMlpBackward mlp{pass.backward_input(input), pass.backward_layer(up),
                              pass.backward_layer(down), incoming, pass.activation(activation)};
  pass.run(host, [&](const Context& context) { sparse_mlp_backward(mlp, context); });
}

void run_gradient_cast(handle host, handle gradient, handle weight_scale, handle x_scale,
                       handle row_codes, handle row_scales, handle column_codes,
                       handle column_scales) {
  Tensors tensors("cast_gradient");
  const auto form = [&](handle codes, handle scales) {
    return QuantizedView{tensors.matrix("codes", codes), tensors.matrix("scales", scales),
                         Granularity::row_tile};
  };
  const GradientCast pass{tensors.matrix("gradient", gradient),
                          tensors.matrix("weight_scale", weight_scale),
                          tensors.matrix("x_scale", x_scale), form(row_codes, row_scales),
                          form(column_codes, column_scales)};
  tensors.run(host, Workspace::none, [&](const Context& context) { cast_gradient(pass, context); });
}

void run_grouped_product(handle host, handle x_codes, handle x_scale, handle weight_codes,
                         handle weight_scale, handle offsets, handle y) {
  Tensors tensors("multiply_grouped");
  const GroupedProduct product{
      {tensors.matrix("x", x_codes), tensors.matrix("x_scale", x_scale)},
      {tensors.stack("weight", weight_codes), tensors.stack("weight_scale", weight_scale)},
      tensors.indices("offsets", offsets),
      tensors.matrix("the output", y)};
  tensors.run(host, [&](const Context& context) { multiply_grouped(product, context); });
}

}  // namespace

void define_layers(nb::module_& module) {
  nb::enum_<Recipe>(module, "Recipe")
      .value("rowwise", Recipe::rowwise)
      .value("tensorwise", Recipe::tensorwise)
      .value("blockwise", Recipe::blockwise);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("relu", Activation::relu);
  module.attr("FUSED_WIDTH_MULTIPLE") = kChunkLength;
  module.attr("MOST_NORM_FEATURES") = kMostNormColumns;
  module.attr("MOST_GATED_FEATURES") = kMostGatedColumns;
  module.attr("MOST_GROUPS") = kMostGroups;

  module.def("project_forward", run_project_forward, "host"_a, "recipe"_a, "input"_a, "layers"_a,
             "offsets"_a = nb::none());
  module.def("project_backward", run_project_backward, "host"_a, "recipe"_a, "input"_a, "layers"_a,
             "gradients"_a, "offsets"_a = nb::none());
  module.def("gated_mlp_forward", run_gated_mlp_forward, "host"_a, "recipe"_a, "input"_a,
             "layers"_a, "product"_a, "choices"_a = nb::none(), "counts"_a = nb::none());
  module.def("gated_mlp_backward", run_gated_mlp_backward, "host"_a, "recipe"_a, "input"_a,
             "layers"_a, "product"_a, "gradient"_a, "choices"_a = nb::none(),
             "choice_weight_gradient"_a = nb::none());
  module.def("sparse_mlp_forward", run_sparse_mlp_forward);
  module.def("sparse_mlp_backward", run_sparse_mlp_backward, "host"_a, "input"_a, "layers"_a,
             "activation"_a.none(), "gradient"_a);
  module.def("cast_gradient", run_gradient_cast);
  module.def("multiply_grouped", run_grouped_product);
}

}  // namespace octavo::bindings
