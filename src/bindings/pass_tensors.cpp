#include "bindings/pass_tensors.h"

#include <algorithm>
#include <type_traits>

#include "bindings/norm_and_gate.h"
#include "bindings/symbolic_size.h"
#include "plan/sparse_matrix.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;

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

}  // namespace

nb::tuple saved_sizes(handle block, bool is_symbolic) {
  if (is_symbolic) {
    const SavedLayout layout(read_block_shape<SymbolicSize>(block));
    return nb::make_tuple(layout.code_count.value(), layout.float_count.value());
  }
  const SavedLayout layout(read_block_shape<std::int64_t>(block));
  return nb::make_tuple(layout.code_count, layout.float_count);
}

PassTensors::PassTensors(std::string_view operation, const std::array<handle, 3>& saved)
    : Tensors(operation),
      block_(read_block_shape<std::int64_t>(saved[0])),
      saved_(read_saved(saved[1], saved[2])) {
  depend_on(block_.recipe, block_.rows, block_.features, block_.groups.value_or(0),
            block_.is_frozen, block_.saves_input, block_.recasts_input);
  for (const std::int64_t width : block_.widths) depend_on(width);
  for (const std::int64_t rank : block_.ranks) depend_on(rank);
}

ForwardInput PassTensors::forward_input(handle tuple, handle offsets) {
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

ForwardLayer PassTensors::forward_layer(std::size_t index, handle tuple) {
  const auto [weight, given_scale, bias, y] = unpack<4>(tuple);
  return {.weight = optional_stack("weight", weight).value_or(View{}),
          .bias = optional_vectors("bias", bias),
          .y = optional_matrix("the output", y).value_or(View{}),
          .weight_scale = weight_scale(index, given_scale),
          .adapter = adapter(index, tuple)};
}

BackwardInput PassTensors::backward_input(handle tuple, handle offsets) {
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

BackwardLayer PassTensors::backward_layer(std::size_t index, handle tuple) {
  const auto [weight, given_scale, weight_gradient, bias_gradient] = unpack<4>(tuple);
  return {.weight = optional_stack("weight", weight).value_or(View{}),
          .weight_scale = weight_scale(index, given_scale),
          .weight_gradient = optional_stack("the weight's gradient", weight_gradient),
          .bias_gradient = optional_vectors("the bias's gradient", bias_gradient),
          .adapter = adapter(index, tuple)};
}

std::optional<Choices> PassTensors::choices(handle tuple) {
  if (tuple.is_none()) return std::nullopt;
  const auto [experts, weights, per_token] = unpack<3>(tuple);
  const Choices choices{indices("indices", experts), row("weights", weights),
                        nb::cast<std::int64_t>(per_token), block_.groups.value_or(0)};
  depend_on(choices.per_token);
  return choices;
}

SparseView PassTensors::pruned(handle tuple) {
  if (tuple.is_none()) return {};
  SparseView view = sparse(tuple);
  view.data.shape.columns = std::min(view.data.shape.columns, kept_columns(view.columns));
  depend_on(view.columns);
  return view;
}

SavedTensors PassTensors::read_saved(handle codes, handle floats) {
  const SavedTensors::Layout layout(block_);
  return {block_, vector("the saved codes", codes, DType::e4m3, layout.code_count),
          vector("the saved scales", floats, DType::float32, layout.float_count)};
}

std::optional<Adapter> PassTensors::adapter(std::size_t index, handle layer) {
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

Dropout PassTensors::dropout(handle probability, handle seed) {
  depend_on(seed.is_none());
  if (seed.is_none()) return {};
  const Indices given = indices("the seed", seed);
  if (given.count != 1) Checks("linear").fail("dropout has ", given.count, " seeds, but needs 1");
  return Dropout::of(nb::cast<double>(probability), static_cast<const std::uint32_t*>(given.data));
}

View PassTensors::weight_scale(std::size_t index, handle given) {
  return optional_stack("the weight's scale", given).value_or(saved_.weight_scale(index));
}

std::optional<View> PassTensors::optional_vectors(std::string_view name, handle tensor) {
  const std::optional<View> rows = optional_matrix(name, tensor);
  if (!rows) return std::nullopt;
  const auto [data, dtype, shape, strides] = *rows;
  return View{data, dtype, {shape.rows, 1, shape.columns}, {strides.row, 0, strides.column}};
}

}  // namespace octavo::bindings
