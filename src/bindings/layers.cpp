// A pass takes its tensors in tuples, which _core.pyi spells out.
#include "bindings/layers.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "bindings/norm_and_gate.h"
#include "bindings/symbolic_size.h"
#include "bindings/tensors.h"
#include "layers/gated_mlp.h"
#include "layers/projections.h"
#include "layers/saved.h"
#include "layers/sparse_mlp.h"
#include "plan/row_cast_plan.h"
#include "plan/sparse_matrix.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;
using nb::literals::operator""_a;

template <typename Size>
Size read_size(handle number) {
  if constexpr (std::is_integral_v<Size>) {
    return nb::cast<Size>(number);
  } else {
    return Size(nb::borrow(number));
  }
}

template <typename Size>
std::array<Size, kMaxProjections> read_sizes(handle tuple) {
  std::array<Size, kMaxProjections> sizes{};
  std::size_t layer = 0;
  for (const handle size : nb::borrow<nb::tuple>(tuple)) sizes.at(layer++) = read_size<Size>(size);
  return sizes;
}

template <typename Size>
BlockShape<Size> read_block_shape(handle tuple) {
  const auto [recipe, rows, features, groups, widths, is_mlp, has_norm, is_frozen, saves_input,
              recasts_input, is_centered, is_joined, ranks] = unpack<13>(tuple);
  return {nb::cast<Recipe>(recipe),
          read_size<Size>(rows),
          read_size<Size>(features),
          groups.is_none() ? std::nullopt : std::optional(read_size<Size>(groups)),
          read_sizes<Size>(widths),
          nb::cast<bool>(is_mlp),
          nb::cast<bool>(has_norm),
          nb::cast<bool>(is_frozen),
          nb::cast<bool>(saves_input),
          nb::cast<bool>(recasts_input),
          nb::cast<bool>(is_centered),
          nb::cast<bool>(is_joined),
          read_sizes<Size>(ranks)};
}

nb::tuple saved_sizes(handle block, bool is_symbolic) {
  if (is_symbolic) {
    const SavedLayout layout(read_block_shape<SymbolicSize>(block));
    return nb::make_tuple(layout.code_count.value(), layout.float_count.value());
  }
  const SavedLayout layout(read_block_shape<std::int64_t>(block));
  return nb::make_tuple(layout.code_count, layout.float_count);
}

/// Reads the tuples of one pass.
class PassTensors : public Tensors {
 public:
  PassTensors(std::string_view operation, handle saved)
      : PassTensors(operation, unpack<3>(saved)) {}

  Recipe recipe() const { return block_.recipe; }
  const SavedTensors& saved() const { return saved_; }

  ForwardInput forward_input(handle tuple, handle offsets = nb::none()) {
    const auto [x, norm, amax_limit, given_scale] = unpack<4>(tuple);
    ForwardInput input{matrix("x", x), {}, {}};
    if (!offsets.is_none()) input.offsets = indices("offsets", offsets);
    if (!norm.is_none()) input.norm = read_norm(*this, norm, saved_.statistics());
    if (block_.saves_input) input.saved = saved_.input();
    if (!block_.is_frozen) return input;
    input.frozen = FrozenCasts{.x_scale = optional_stack("input_scale", given_scale)};
    if (!amax_limit.is_none()) input.frozen->amax_limit = nb::cast<float>(amax_limit);
    return input;
  }

  ForwardLayer forward_layer(std::size_t index, handle tuple) {
    const auto [weight, given_scale, bias, y] = unpack<4>(tuple);
    return {.weight = optional_stack("weight", weight).value_or(View{}),
            .bias = optional_vectors("bias", bias),
            .y = optional_matrix("the output", y).value_or(View{}),
            .weight_scale = weight_scale(index, given_scale),
            .adapter = adapter(index, tuple)};
  }

  BackwardInput backward_input(handle tuple, handle offsets = nb::none()) {
    const auto [x_gradient, source] = unpack<2>(tuple);
    BackwardInput input{optional_matrix("the input's gradient", x_gradient), saved_.input()};
    if (!offsets.is_none()) input.offsets = indices("offsets", offsets);
    if (source.is_none()) return input;
    const auto [x, norm, weight_gradient, bias_gradient, skip_gradient] = unpack<5>(source);
    input.x = matrix("x", x);
    if (norm.is_none()) return input;
    input.norm = {read_norm(*this, norm, saved_.statistics()),
                  optional_matrix("the norm's weight gradient", weight_gradient),
                  optional_matrix("the norm's bias gradient", bias_gradient),
                  optional_matrix("the skip gradient", skip_gradient)};
    return input;
  }

  BackwardLayer backward_layer(std::size_t index, handle tuple) {
    const auto [weight, given_scale, weight_gradient, bias_gradient] = unpack<4>(tuple);
    return {.weight = optional_stack("weight", weight).value_or(View{}),
            .weight_scale = weight_scale(index, given_scale),
            .weight_gradient = optional_stack("the weight's gradient", weight_gradient),
            .bias_gradient = optional_vectors("the bias's gradient", bias_gradient),
            .adapter = adapter(index, tuple)};
  }

  std::optional<Choices> choices(handle tuple) {
    if (tuple.is_none()) return std::nullopt;
    const auto [experts, weights, per_token] = unpack<3>(tuple);
    const Choices choices{indices("indices", experts), matrix("weights", weights),
                          nb::cast<std::int64_t>(per_token), block_.groups.value_or(0)};
    depend_on(choices.per_token);
    return choices;
  }

  /// Its codes come with the padding of their rows.
  SparseView pruned(handle tuple) {
    if (tuple.is_none()) return {};
    SparseView view = sparse(tuple);
    view.data.shape.columns = std::min(view.data.shape.columns, kept_columns(view.columns));
    depend_on(view.columns);
    return view;
  }

 private:
  PassTensors(std::string_view operation, const std::array<handle, 3>& saved)
      : Tensors(operation),
        block_(read_block_shape<std::int64_t>(saved[0])),
        saved_(read_saved(saved[1], saved[2])) {
    depend_on(block_.recipe, block_.rows, block_.features, block_.groups.value_or(0),
              block_.is_frozen, block_.saves_input, block_.recasts_input);
    for (const std::int64_t width : block_.widths) depend_on(width);
    for (const std::int64_t rank : block_.ranks) depend_on(rank);
  }

  SavedTensors read_saved(handle codes, handle floats) {
    const SavedTensors::Layout layout(block_);
    return {block_, vector("the saved codes", codes, DType::e4m3, layout.code_count),
            vector("the saved scales", floats, DType::float32, layout.float_count)};
  }

  /// A layer's tuple has it as a fifth item, if at all.
  std::optional<Adapter> adapter(std::size_t index, handle layer) {
    if (PyTuple_Size(layer.ptr()) < 5) return std::nullopt;
    const auto [first, second, seed, scale, probability, first_gradient, second_gradient] =
        unpack<7>(unpack<5>(layer).back());
    depend_on(index);
    return Adapter{matrix("an adapter's first factor", first),
                   matrix("an adapter's second factor", second),
                   nb::cast<float>(scale),
                   dropout(probability, seed),
                   saved_.inner_product(index, block_.ranks.at(index)),
                   optional_matrix("an adapter's gradient", first_gradient),
                   optional_matrix("an adapter's gradient", second_gradient)};
  }

  Dropout dropout(handle probability, handle seed) {
    depend_on(seed.is_none());
    if (seed.is_none()) return {};
    const Indices given = indices("the seed", seed);
    if (given.count != 1) Checks("linear").fail("dropout has ", given.count, " seeds, but needs 1");
    return Dropout::of(nb::cast<double>(probability),
                       static_cast<const std::uint32_t*>(given.data));
  }

  /// A weight that comes in FP8 brings its own.
  View weight_scale(std::size_t index, handle given) {
    return optional_stack("the weight's scale", given).value_or(saved_.weight_scale(index));
  }

  /// A stack with a matrix for each of the tensor's rows.
  std::optional<View> optional_vectors(std::string_view name, handle tensor) {
    const std::optional<View> rows = optional_matrix(name, tensor);
    if (!rows) return std::nullopt;
    const auto [data, dtype, shape, strides] = *rows;
    return View{data, dtype, {shape.rows, 1, shape.columns}, {strides.row, 0, strides.column}};
  }

  BlockShape<std::int64_t> block_;
  SavedTensors saved_;
};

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
                       pass.optional_matrix("the gradient of weights", choice_weight_gradient)};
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
