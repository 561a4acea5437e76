#include "bindings/layers.h"

#include <array>
#include <cstddef>
#include <optional>
#include <span>

#include "bindings/norm_and_gate.h"
#include "bindings/pass_tensors.h"
#include "bindings/tensors.h"
#include "layers/gated_mlp.h"
#include "layers/projections.h"
#include "layers/saved.h"
#include "layers/sparse_mlp.h"
#include "plan/row_cast_plan.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;
using nb::literals::operator""_a;

void run_project_forward(handle host, handle saved, handle input, const nb::tuple& layers,
                         handle offsets, handle residual) {
  PassTensors pass(offsets.is_none() ? "linear" : "grouped_linear", saved);
  const ForwardInput source = pass.forward_input(input, offsets);
  std::array<ForwardLayer, kMaxProjections> read;
  const std::size_t count = layers.size();
  for (std::size_t i = 0; i < count; ++i) read.at(i) = pass.forward_layer(i, layers[i]);
  read[0].residual = read_residual(pass, residual);
  pass.run(host, Workspace::cached, [&](const Context& context) {
    project_forward(source, std::span(read).first(count), pass.recipe(), context);
  });
}

/// A layer whose gradient is None is left out.
void run_project_backward(handle host, handle saved, handle input, const nb::tuple& layers,
                          const nb::tuple& gradients, handle offsets, float multiplier) {
  PassTensors pass(offsets.is_none() ? "linear" : "grouped_linear", saved);
  std::array<BackwardLayer, kMaxProjections> read;
  std::array<View, kMaxProjections> incoming;
  std::size_t count = 0;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    const std::optional<View> gradient = pass.optional_matrix("the gradient", gradients[i]);
    if (!gradient) continue;
    incoming.at(count) = *gradient;
    read.at(count++) = pass.backward_layer(i, layers[i]);
  }
  read[0].multiplier = multiplier;
  const BackwardInput source = pass.backward_input(input, offsets);
  pass.run(host, Workspace::cached, [&](const Context& context) {
    project_backward(source, std::span(read).first(count), std::span(incoming).first(count),
                     pass.recipe(), context);
  });
}

void run_gated_mlp_forward(handle host, handle saved, handle input, handle layers,
                           Activation activation, handle choices, handle counts, MlpForm form,
                           handle residual) {
  PassTensors pass(choices.is_none() ? "linear" : "experts", saved);
  pass.depend_on(form);
  const auto [gate, up, down] = unpack<3>(layers);
  GatedMlpForward mlp{pass.forward_input(input),
                      pass.forward_layer(0, gate),
                      pass.forward_layer(1, up),
                      pass.forward_layer(kDownLayer, down),
                      activation,
                      form,
                      pass.saved().product_scale(),
                      pass.choices(choices),
                      pass.optional_matrix("the counts", counts)};
  mlp.down.residual = read_residual(pass, residual);
  pass.run(host, Workspace::cached,
           [&](const Context& context) { gated_mlp_forward(mlp, pass.recipe(), context); });
}

void run_gated_mlp_backward(handle host, handle saved, handle input, handle layers, handle product,
                            handle gradient, handle choices, handle choice_weight_gradient,
                            float multiplier) {
  PassTensors pass(choices.is_none() ? "linear" : "experts", saved);
  const auto [gate, up, down] = unpack<3>(layers);
  GatedMlpBackward mlp{pass.backward_input(input),
                       pass.backward_layer(0, gate),
                       pass.backward_layer(1, up),
                       pass.backward_layer(kDownLayer, down),
                       pass.matrix("the gradient", gradient),
                       read_gate(pass, product),
                       pass.saved().product_scale().value_or(View{}),
                       pass.choices(choices),
                       pass.optional_row("the gradient of weights", choice_weight_gradient)};
  mlp.down.multiplier = multiplier;
  pass.run(host, Workspace::cached,
           [&](const Context& context) { gated_mlp_backward(mlp, pass.recipe(), context); });
}

void run_sparse_mlp_forward(handle host, handle saved, handle input, handle layers,
                            handle activation, handle counts) {
  PassTensors pass("nn.SparseMLP", saved);
  const auto [up, down] = unpack<2>(layers);
  SparseMlpForward mlp{pass.forward_input(input), pass.forward_layer(0, up),
                       pass.forward_layer(1, down), pass.pruned(activation),
                       pass.matrix("the counts", counts)};
  mlp.up.y.dtype = mlp.down.y.dtype;
  pass.run(host, Workspace::cached,
           [&](const Context& context) { sparse_mlp_forward(mlp, context); });
}

void run_sparse_mlp_backward(handle host, handle saved, handle input, handle layers,
                             handle activation, handle gradient) {
  PassTensors pass("nn.SparseMLP", saved);
  const auto [up, down] = unpack<2>(layers);
  const SparseMlpBackward mlp{pass.backward_input(input), pass.backward_layer(0, up),
                              pass.backward_layer(1, down), pass.matrix("the gradient", gradient),
                              pass.pruned(activation)};
  pass.run(host, Workspace::cached,
           [&](const Context& context) { sparse_mlp_backward(mlp, context); });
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
      .value("blockwise", Recipe::blockwise)
      .value("backward", Recipe::backward);
  nb::enum_<Activation>(module, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu2", Activation::relu2)
      .value("relu", Activation::relu);
  nb::enum_<MlpForm>(module, "MlpForm")
      .value("gated", MlpForm::gated)
      .value("plain", MlpForm::plain)
      .value("gate_up", MlpForm::gate_up)
      .value("up_gate", MlpForm::up_gate);
  module.attr("MAX_PROJECTIONS") = kMaxProjections;
  module.attr("FUSED_WIDTH_MULTIPLE") = kChunkLength;
  module.attr("MAX_NORM_FEATURES") = kMaxNormColumns;
  module.attr("MAX_GATED_FEATURES") = kMaxGatedColumns;
  module.attr("MAX_GROUPS") = kMaxGroups;

  module.def("saved_sizes", saved_sizes);
  module.def("project_forward", run_project_forward, "host"_a, "saved"_a, "input"_a, "layers"_a,
             "offsets"_a = nb::none(), "residual"_a = nb::none());
  module.def("project_backward", run_project_backward, "host"_a, "saved"_a, "input"_a, "layers"_a,
             "gradients"_a, "offsets"_a = nb::none(), "multiplier"_a = 1.0F);
  module.def("gated_mlp_forward", run_gated_mlp_forward, "host"_a, "saved"_a, "input"_a, "layers"_a,
             "activation"_a, "choices"_a = nb::none(), "counts"_a = nb::none(),
             "form"_a = MlpForm::gated, "residual"_a = nb::none());
  module.def("gated_mlp_backward", run_gated_mlp_backward, "host"_a, "saved"_a, "input"_a,
             "layers"_a, "product"_a, "gradient"_a, "choices"_a = nb::none(),
             "choice_weight_gradient"_a = nb::none(), "multiplier"_a = 1.0F);
  module.def("sparse_mlp_forward", run_sparse_mlp_forward);
  module.def("sparse_mlp_backward", run_sparse_mlp_backward, "host"_a, "saved"_a, "input"_a,
             "layers"_a, "activation"_a.none(), "gradient"_a);
  module.def("cast_gradient", run_gradient_cast);
  module.def("multiply_grouped", run_grouped_product);
  define_norm_and_gate(module);
}

}  // namespace octavo::bindings
