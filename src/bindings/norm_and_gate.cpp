#include "bindings/norm_and_gate.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;
using nb::literals::operator""_a;

void run_norm_forward(handle host, handle x, handle norm, handle statistics, handle residual,
                      handle y) {
  Tensors tensors("normalize");
  const View input = tensors.matrix("x", x);
  const Norm read = read_norm(tensors, norm, tensors.matrix("the norm's statistics", statistics));
  const std::optional<Residual> sum = read_residual(tensors, residual);
  const View output = tensors.matrix("the output", y);
  tensors.run(host, Workspace::none,
              [&](const Context& context) { norm_forward(input, read, sum, output, context); });
}

void run_norm_backward(handle host, handle x, handle norm, handle statistics, handle incoming,
                       handle gradients) {
  Tensors tensors("normalize");
  const auto [gradient, multiplier, skip] = unpack<3>(incoming);
  const auto [of_x, of_weight, of_bias] = unpack<3>(gradients);
  const View input = tensors.matrix("x", x);
  const Norm read = read_norm(tensors, norm, tensors.matrix("the norm's statistics", statistics));
  const IncomingGradients given{tensors.matrix("the gradient", gradient),
                                nb::cast<float>(multiplier),
                                tensors.optional_matrix("the skip gradient", skip)};
  const NormGradients wanted{tensors.optional_matrix("the input's gradient", of_x),
                             tensors.optional_matrix("the norm's weight gradient", of_weight),
                             tensors.optional_matrix("the norm's bias gradient", of_bias)};
  tensors.run(host, Workspace::cached,
              [&](const Context& context) { norm_backward(input, read, given, wanted, context); });
}

void run_gate_forward(handle host, handle gate, handle y) {
  Tensors tensors("activate");
  const Gate read = read_gate(tensors, gate);
  const View output = tensors.matrix("the output", y);
  tensors.run(host, Workspace::none,
              [&](const Context& context) { gate_forward(read, output, context); });
}

void run_gate_backward(handle host, handle gate, handle gradient, handle gradients) {
  Tensors tensors("activate");
  const auto [of_first, of_second] = unpack<2>(gradients);
  const Gate read = read_gate(tensors, gate);
  const View incoming = tensors.matrix("the gradient", gradient);
  const View first = tensors.optional_matrix("gate's gradient", of_first).value_or(View{});
  const View second = tensors.optional_matrix("up's gradient", of_second).value_or(View{});
  tensors.run(host, Workspace::none, [&](const Context& context) {
    gate_backward(read, incoming, first, second, context);
  });
}

}  // namespace

Norm read_norm(Tensors& tensors, handle tuple, const View& statistics) {
  const auto [weight, bias, epsilon, weight_offset, is_centered] = unpack<5>(tuple);
  const Norm norm{tensors.optional_matrix("the norm's weight", weight),
                  tensors.optional_matrix("the norm's bias", bias),
                  nb::cast<float>(epsilon),
                  nb::cast<float>(weight_offset),
                  nb::cast<bool>(is_centered),
                  statistics};
  tensors.depend_on(norm.is_centered);
  return norm;
}

std::optional<Residual> read_residual(Tensors& tensors, handle tuple) {
  if (tuple.is_none()) return std::nullopt;
  const auto [x, multiplier] = unpack<2>(tuple);
  return Residual{tensors.matrix("the residual", x), nb::cast<float>(multiplier)};
}

Gate read_gate(Tensors& tensors, handle tuple) {
  const auto [activation, form, first, second] = unpack<4>(tuple);
  const Gate gate{nb::cast<Activation>(activation), nb::cast<MlpForm>(form),
                  tensors.optional_matrix("gate's output", first).value_or(View{}),
                  tensors.optional_matrix("up's output", second).value_or(View{})};
  tensors.depend_on(gate.form);
  return gate;
}

void define_norm_and_gate(nb::module_& module) {
  module.def("norm_forward", run_norm_forward, "host"_a, "x"_a, "norm"_a, "statistics"_a,
             "residual"_a.none(), "y"_a);
  module.def("norm_backward", run_norm_backward);
  module.def("gate_forward", run_gate_forward);
  module.def("gate_backward", run_gate_backward);
}

}  // namespace octavo::bindings
