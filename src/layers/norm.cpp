#include "layers/norm.h"

#include "layers/fusion_checks.h"

namespace octavo {

void norm_forward(const View& x, const Norm& norm, const std::optional<Residual>& residual,
                  const View& y, const Context& context) {
  Call call("normalize", context);
  const Checks& check = call.check();
  const RowNorm rows = checked_norm(check, norm, x);
  check_aligned_matrix(check, "the output", y, x.shape);
  if (residual) check_aligned_matrix(check, "the residual", residual->x, x.shape);
  const Residual sum = residual.value_or(Residual{});
  normalize(call, rows, sum.x, sum.multiplier, y);
}

void norm_backward(const View& x, const Norm& norm, const IncomingGradients& incoming,
                   const NormGradients& gradients, const Context& context) {
  Call call("normalize", context);
  differentiate_norm(call, x, norm, incoming, gradients);
}

void differentiate_norm(Call& call, const View& x, const Norm& norm,
                        const IncomingGradients& incoming, const NormGradients& gradients) {
  const Checks& check = call.check();
  const RowNorm rows = checked_norm(check, norm, x);
  const Shape parameter{1, 1, x.shape.columns};
  check_aligned_matrix(check, "the gradient", incoming.gradient, x.shape);
  if (incoming.skip) check_aligned_matrix(check, "the skip gradient", *incoming.skip, x.shape);
  if (gradients.x) check_fused_matrix(check, "the input's gradient", *gradients.x, x);
  if (gradients.weight) check.output("the norm's weight gradient", *gradients.weight, parameter);
  if (gradients.bias) {
    if (!norm.bias) check.fail("the norm has no bias, but a gradient is wanted for one");
    check.output("the norm's bias gradient", *gradients.bias, parameter);
  }
  find_norm_gradient(call, rows, incoming, gradients);
}

}  // namespace octavo
