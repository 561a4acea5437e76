// The tensors of a product's `finish`, and what must come of them.
#pragma once

#include <optional>
#include <ostream>

#include "harness/fused_reference.h"
#include "harness/random.h"
#include "plan/finish.h"

namespace octavo::test {

struct FinishCase {
  std::optional<DType> residual = {};
  std::optional<Activation> activation = {};
  bool finds_amax = false;
  float out_scale = 0;  ///< none, or a power of two, so that the division is exact
  bool saturates_infinities = false;
  bool spoils_residual = false;  ///< with NaN and both infinities

  friend std::ostream& operator<<(std::ostream& stream, const FinishCase& c);
};

class FinishCheck {
 public:
  FinishCheck(DeviceKind device, const FinishCase& c, Shape out, Random& random);

  Finish finish() const;
  /// For `sums` that float32 holds exactly, with the residual too.
  Verdict verdict(const Tensor& out, const Reals& sums) const;

 private:
  Estimate result(const Reals& sums) const;

  FinishCase case_;
  std::optional<Tensor> residual_;
  std::optional<Tensor> amax_;
  std::optional<Tensor> out_scale_;
};

}  // namespace octavo::test
