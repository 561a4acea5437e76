// A pass takes its tensors in tuples, which _core.pyi spells out.
#include "bindings/rotary.h"

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "bindings/tensors.h"
#include "ops/rotary.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;

/// Reads the tuples of one pass.
class RotaryTensors : public Tensors {
 public:
  RotaryTensors() : Tensors("rotate_heads") {}

  RotaryForward forward(handle tuple) {
    const auto [x, norm, y] = unpack<3>(tuple);
    return {heads("x", x), read_norm(norm), heads("the output", y)};
  }

  RotaryBackward backward(handle tuple) {
    const auto [x, norm, gradient, x_gradient, weight_gradient, bias_gradient] = unpack<6>(tuple);
    return {optional_heads("x", x).value_or(HeadsView{}),
            read_norm(norm),
            heads("the gradient", gradient),
            optional_heads("the gradient of x", x_gradient),
            optional_matrix("the weight's gradient", weight_gradient),
            optional_matrix("the bias's gradient", bias_gradient)};
  }

  RotaryOptions options(handle rotation, bool over_all_heads) {
    depend_on(rotation.is_none(), over_all_heads);
    if (rotation.is_none()) return {.tables = std::nullopt, .over_all_heads = over_all_heads};
    const auto [cos, sin, pairs, half_tables] = unpack<4>(rotation);
    const RotaryOptions options{RotaryTables{stack("cos", cos), stack("sin", sin)},
                                nb::cast<bool>(pairs), nb::cast<bool>(half_tables), over_all_heads};
    depend_on(options.pairs, options.half_tables);
    return options;
  }

 private:
  std::optional<HeadsView> optional_heads(std::string_view name, handle tensor) {
    depend_on(tensor.is_none());
    if (tensor.is_none()) return std::nullopt;
    return heads(name, tensor);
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
};

void run_forward(handle host, const nb::tuple& tensors, handle rotation, bool over_all_heads) {
  RotaryTensors pass;
  std::array<RotaryForward, kRotaryTensors> read;
  const std::size_t count = tensors.size();
  for (std::size_t i = 0; i < count; ++i) read.at(i) = pass.forward(tensors[i]);
  const RotaryOptions options = pass.options(rotation, over_all_heads);
  pass.run(host, Workspace::none, [&](const Context& context) {
    rotary_forward(std::span(read).first(count), options, context);
  });
}

void run_backward(handle host, const nb::tuple& tensors, handle rotation, bool over_all_heads) {
  RotaryTensors pass;
  std::array<RotaryBackward, kRotaryTensors> read;
  const std::size_t count = tensors.size();
  for (std::size_t i = 0; i < count; ++i) read.at(i) = pass.backward(tensors[i]);
  const RotaryOptions options = pass.options(rotation, over_all_heads);
  pass.run(host, Workspace::cached, [&](const Context& context) {
    rotary_backward(std::span(read).first(count), options, context);
  });
}

}  // namespace

void define_rotary(nb::module_& module) {
  module.def("can_rotate", [](std::int64_t head_size, std::int64_t rotary_size, std::int64_t heads,
                              bool over_all_heads) {
    return can_rotate(head_size, rotary_size, over_all_heads ? heads : 1);
  });
  module.def("rotary_forward", run_forward, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  module.def("rotary_backward", run_backward, nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace octavo::bindings
