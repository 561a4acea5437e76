// The tensors of a product's `fusion`, and what must come of them.
#pragma once

#include <optional>
#include <ostream>

#include "harness/fused_reference.h"
#include "harness/random.h"
#include "plan/epilogue_fusion.h"

namespace octavo::test {

struct FusionCase {
  std::optional<DType> residual = {};
  std::optional<Activation> activation = {};
  bool finds_amax = false;
  float out_scale = 0;  ///< none, or a power of two, so that the division is exact
  bool saturates_infinities = false;
  bool spoils_residual = false;  ///< with NaN and both infinities
  float multiplier = 1;          ///< a power of two, of either sign

  friend std::ostream& operator<<(std::ostream& stream, const FusionCase& c);
};

class FusionCheck {
 public:
  FusionCheck(DeviceKind device, const FusionCase& c, Shape out, Random& random);

  EpilogueFusion fusion() const;
  /// For `sums` that float32 holds exactly, with the residual too.
  Verdict verdict(const Tensor& out, const Reals& sums) const;

 private:
  Estimate result(const Reals& sums) const;

  FusionCase case_;
  std::optional<Tensor> residual_;
  std::optional<Tensor> amax_;
  std::optional<Tensor> out_scale_;
};

}  // namespace octavo::test
