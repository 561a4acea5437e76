#include "harness/fusion_check.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "harness/reference.h"
#include "ops/checks.h"

namespace octavo::test {
namespace {

constexpr Shape kScalar{1, 1, 1};

Array filled(Shape shape, float value) {
  return Array::generate(DType::float32, shape, [&](Index) { return value; });
}

Verdict has_amax_of(const Tensor& amax, const Estimate& result) {
  Estimate wanted(kScalar);
  double& largest = wanted.values.elements[0];
  for (const double value : result.values.elements) {
    if (std::isnan(value) || std::abs(value) > largest) largest = std::abs(value);
  }
  wanted.bounds.elements[0] = std::ranges::max(result.bounds.elements);
  return has_values("the amax", amax, wanted.values, wanted.bounds);
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const FusionCase& c) {
  if (c.residual) stream << (c.spoils_residual ? ", spoiled" : ",") << " residual " << *c.residual;
  if (c.multiplier != 1) stream << ", multiplier " << c.multiplier;
  if (c.activation) stream << ", " << *c.activation;
  if (c.finds_amax) stream << ", amax";
  if (c.out_scale != 0) stream << ", out_scale " << c.out_scale;
  if (c.saturates_infinities) stream << ", infinities saturate";
  return stream;
}

FusionCheck::FusionCheck(DeviceKind device, const FusionCase& c, Shape out, Random& random)
    : case_(c) {
  if (c.residual) {
    Array residual = random.integers(*c.residual, out, 100);
    if (c.spoils_residual) random.spoil(residual);
    residual_.emplace(device, residual, kAligned);
  }
  if (c.finds_amax) amax_.emplace(device, filled(kScalar, 0));
  if (c.out_scale != 0) out_scale_.emplace(device, filled(kScalar, c.out_scale));
}

EpilogueFusion FusionCheck::fusion() const {
  return {residual_ ? residual_->view() : View{},
          case_.activation,
          amax_ ? floats_of(*amax_) : nullptr,
          out_scale_ ? floats_of(*out_scale_) : nullptr,
          case_.saturates_infinities,
          case_.multiplier};
}

Estimate FusionCheck::result(const Reals& sums) const {
  Estimate result(sums.shape);
  result.values = reference::times(sums, case_.multiplier);
  if (residual_) {
    const Array residual = residual_->read();
    for_each_index(sums.shape, [&](Index index) { result.values[index] += residual.value(index); });
  }
  if (case_.activation == Activation::relu) {
    for (double& value : result.values.elements) value = value < 0 ? 0 : value;
  } else if (case_.activation) {
    const Array gate = Array::generate(DType::float32, sums.shape, [&](Index index) {
      return static_cast<float>(result.values[index]);
    });
    return reference::activated_times(*case_.activation, gate, filled(sums.shape, 1));
  }
  return result;
}

Verdict FusionCheck::verdict(const Tensor& out, const Reals& sums) const {
  Estimate wanted = result(sums);
  const Verdict amax = amax_ ? has_amax_of(*amax_, wanted) : testing::AssertionSuccess();
  if (case_.out_scale != 0) {
    for (double& value : wanted.values.elements) {
      if (std::isinf(value) && !case_.saturates_infinities)
        value = std::numeric_limits<double>::quiet_NaN();
    }
    wanted.values = reference::times(wanted.values, 1 / case_.out_scale);
    wanted.bounds = reference::times(wanted.bounds, 1 / case_.out_scale);
  }
  return has_values("out", out, wanted.values, wanted.bounds) & amax;
}

}  // namespace octavo::test
