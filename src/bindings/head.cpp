// A pass takes its tensors in tuples, which _core.pyi spells out.
#include "bindings/head.h"

#include <cstdint>
#include <string_view>

#include "bindings/tensors.h"
#include "layers/head.h"
#include "plan/head_plan.h"

namespace octavo::bindings {
namespace {

namespace nb = nanobind;
using nb::handle;

class HeadTensors : public Tensors {
 public:
  HeadTensors() : Tensors("linear_cross_entropy") {}

  Head head(handle tuple) {
    const auto [x, weight, bias, target, ignored, smoothing, scale, cap, is_float16] =
        unpack<9>(tuple);
    const Head head{matrix("x", x),
                    matrix("weight", weight),
                    optional_matrix("bias", bias),
                    {indices("target", target), nb::cast<std::int64_t>(ignored)},
                    nb::cast<double>(smoothing),
                    {nb::cast<float>(scale), cap.is_none() ? 0.0F : nb::cast<float>(cap)},
                    nb::cast<bool>(is_float16) ? DType::float16 : DType::bfloat16};
    depend_on(head.dtype);
    return head;
  }

  HeadGradients gradients(handle tuple) {
    const auto [x, weight, bias] = unpack<3>(tuple);
    return {optional_matrix("the input's gradient", x),
            optional_matrix("the weight's gradient", weight),
            optional_matrix("the bias's gradient", bias)};
  }

  float* floats(std::string_view name, handle tensor, std::int64_t count) {
    return static_cast<float*>(vector(name, tensor, DType::float32, count));
  }
};

void run_token_losses(handle host, handle head, handle losses) {
  HeadTensors tensors;
  const Head source = tensors.head(head);
  float* const out = tensors.floats("the losses", losses, source.x.shape.rows);
  tensors.run(host, Workspace::cached,
              [&](const Context& context) { find_token_losses(source, out, context); });
}

void run_token_losses_backward(handle host, handle head, handle incoming, handle gradients) {
  HeadTensors tensors;
  const Head source = tensors.head(head);
  const float* const of_losses = tensors.floats("the gradients", incoming, source.x.shape.rows);
  const HeadGradients out = tensors.gradients(gradients);
  tensors.run(host, Workspace::cached, [&](const Context& context) {
    differentiate_token_losses(source, of_losses, out, context);
  });
}

void run_reduced_loss(handle host, handle head, bool is_mean, handle loss, handle of_sum,
                      handle gradient_factor) {
  HeadTensors tensors;
  const Head source = tensors.head(head);
  const ReducedLoss out{tensors.floats("the losses", loss, 1), tensors.gradients(of_sum),
                        tensors.floats("the factors", gradient_factor, 1)};
  tensors.run(host, Workspace::cached,
              [&](const Context& context) { find_reduced_loss(source, is_mean, out, context); });
}

void run_reduced_loss_backward(handle host, handle of_sum, handle gradient_factor, handle incoming,
                               handle gradients) {
  HeadTensors tensors;
  const ReducedLoss saved{.of_sum = tensors.gradients(of_sum),
                          .gradient_factor = tensors.floats("the factors", gradient_factor, 1)};
  const float* const of_loss = tensors.floats("the gradients", incoming, 1);
  const HeadGradients out = tensors.gradients(gradients);
  tensors.run(host, Workspace::none, [&](const Context& context) {
    differentiate_reduced_loss(saved, of_loss, out, context);
  });
}

}  // namespace

void define_head(nb::module_& module) {
  module.def("max_single_span", max_single_span);
  module.def("token_losses", run_token_losses);
  module.def("token_losses_backward", run_token_losses_backward);
  module.def("reduced_loss", run_reduced_loss);
  module.def("reduced_loss_backward", run_reduced_loss_backward);
}

}  // namespace octavo::bindings
