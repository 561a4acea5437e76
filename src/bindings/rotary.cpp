// A pass takes its tensors in tuples, which _core.pyi spells out.
#include "bindings/rotary.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "bindings/tensors.h"
#include "ops/rotary.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;

/// Reads the tuples of one pass.
class RotaryTensors : public Tensors {
 public:
  explicit RotaryTensors(handle options) : Tensors("rotate_heads") {
    const auto [rotation, over_all_heads, head_size, heads_first] = unpack<4>(options);
    rotation_ = rotation;
    over_all_heads_ = nb::cast<bool>(over_all_heads);
    head_size_ = nb::cast<std::int64_t>(head_size);
    heads_first_ = nb::cast<bool>(heads_first);
    depend_on(rotation.is_none(), over_all_heads_, head_size_, heads_first_);
  }

  RotaryForward forward(handle tuple) {
    const auto [x, norm, y] = unpack<3>(tuple);
    return {heads("x", x, head_size_), read_norm(norm), result("the output", y)};
  }

  RotaryBackward backward(handle tuple) {
    const auto [x, norm, gradient, x_gradient, weight_gradient, bias_gradient] = unpack<6>(tuple);
    return {optional_heads("x", x).value_or(HeadsView{}),
            read_norm(norm),
            result("the gradient", gradient),
            optional_heads("the gradient of x", x_gradient),
            optional_matrix("the weight's gradient", weight_gradient),
            optional_matrix("the bias's gradient", bias_gradient)};
  }

  RotaryOptions options() {
    if (rotation_.is_none()) return {.tables = std::nullopt, .over_all_heads = over_all_heads_};
    const auto [cos, sin, pairs, half_tables] = unpack<4>(rotation_);
    const RotaryOptions options{RotaryTables{stack("cos", cos), stack("sin", sin)},
                                nb::cast<bool>(pairs), nb::cast<bool>(half_tables),
                                over_all_heads_};
    depend_on(options.pairs, options.half_tables);
    return options;
  }

 private:
  /// Laid out as the results are.
  HeadsView result(std::string_view name, handle tensor) {
    HeadsView view = heads(name, tensor, 0);
    if (heads_first_) {
      std::swap(view.first.shape.rows, view.heads);
      std::swap(view.first.strides.row, view.head_stride);
    }
    return view;
  }

  std::optional<HeadsView> optional_heads(std::string_view name, handle tensor) {
    depend_on(tensor.is_none());
    if (tensor.is_none()) return std::nullopt;
    return heads(name, tensor, head_size_);
  }

  std::optional<HeadNorm> read_norm(handle tuple) {
    depend_on(tuple.is_none());
    if (tuple.is_none()) return std::nullopt;
    const auto [weight, bias, epsilon, weight_offset, is_centered] = unpack<5>(tuple);
    return HeadNorm{optional_matrix("the norm's weight", weight).value_or(View{}),
                    optional_matrix("the norm's bias", bias).value_or(View{}),
                    nb::cast<float>(epsilon), nb::cast<float>(weight_offset),
                    nb::cast<bool>(is_centered)};
  }

  handle rotation_;
  bool over_all_heads_ = false;
  std::int64_t head_size_ = 0;
  bool heads_first_ = false;
};

template <auto Read, auto Operation, Workspace Need>
void run_pass(handle host, const nb::tuple& tensors, handle given_options) {
  RotaryTensors pass(given_options);
  std::array<std::invoke_result_t<decltype(Read), RotaryTensors, handle>, kRotaryTensors> read;
  const std::size_t count = tensors.size();
  for (std::size_t i = 0; i < count; ++i) read.at(i) = (pass.*Read)(tensors[i]);
  const RotaryOptions options = pass.options();
  pass.run(host, Need, [&](const Context& context) {
    Operation(std::span(read).first(count), options, context);
  });
}

}  // namespace

void define_rotary(nb::module_& module) {
  module.def("can_rotate", [](std::int64_t head_size, std::int64_t rotary_size, std::int64_t heads,
                              bool over_all_heads) {
    return can_rotate(head_size, rotary_size, over_all_heads ? heads : 1);
  });
  module.def("rotary_forward", run_pass<&RotaryTensors::forward, rotary_forward, Workspace::none>);
  module.def("rotary_backward",
             run_pass<&RotaryTensors::backward, rotary_backward, Workspace::cached>);
}

}  // namespace octavo::bindings
