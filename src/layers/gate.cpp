#include "layers/gate.h"

#include "layers/fusion_checks.h"

namespace octavo {

void gate_forward(const Gate& gate, const View& y, const Context& context) {
  Call call("activate", context);
  const GatedProduct product = checked_product(call.check(), gate);
  check_fused_matrix(call.check(), "the output", y, product.gate);
  store_gated(call, product, y);
}

void gate_backward(const Gate& gate, const View& gradient, const View& first_gradient,
                   const View& second_gradient, const Context& context) {
  Call call("activate", context);
  const Checks& check = call.check();
  const GatedProduct product = checked_product(check, gate);
  check_fused_matrix(check, "the gradient", gradient, product.gate);
  if (first_gradient.data != nullptr) {
    check_fused_matrix(check, "gate's gradient", first_gradient, gate.first);
  }
  if (second_gradient.data != nullptr) {
    check_fused_matrix(check, "up's gradient", second_gradient, gate.second);
  }
  store_gated_gradient(call, product, gradient,
                       GateAndUp::of(gate.form, first_gradient, second_gradient));
}

}  // namespace octavo
