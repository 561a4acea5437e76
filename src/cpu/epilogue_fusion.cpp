#include "cpu/epilogue_fusion.h"

#include <algorithm>
#include <cstdint>
#include <span>

#include "cpu/shared_amax.h"
#include "cpu/strided.h"
#include "numerics/scale_rule.h"

namespace octavo::cpu {

void apply_fusion(const GemmJob& job, const Region& block, float* sums, int stride,
                  const Kernels& kernels) {
  const EpilogueFusion& fusion = job.fusion;
  const View out = slice(job.out, block);
  const auto columns = static_cast<int>(block.columns);
  float amax = 0;
  for (int row = 0; row < block.rows; ++row, sums += stride) {
    const std::span values(sums, columns);
    if (fusion.residual.data != nullptr) {
      float residual[kRunLength];
      load_row(kernels, slice(fusion.residual, block), row, residual);
      for (int i = 0; i < columns; ++i) sums[i] = sums[i] * fusion.multiplier + residual[i];
    }
    if (fusion.activation) {
      visit_epilogue_activation(*fusion.activation, [&]<Activation Kind>() {
        for (float& value : values) value = activate<Kind>(value).value;
      });
    }
    if (fusion.amax != nullptr) amax = kernels.amax(sums, columns, amax);
    if (fusion.out_scale == nullptr) {
      store_row(kernels, sums, out, row);
      continue;
    }
    const float multiplier = 1.0F / *fusion.out_scale;
    if (fusion.marks_infinities()) std::ranges::transform(values, sums, infinity_to_nan);
    kernels.encode(sums, {&multiplier, true}, columns, out.dtype, out.at<std::uint8_t>(0, row, 0));
  }
  if (fusion.amax != nullptr) atomic_max(*fusion.amax, amax);
}

}  // namespace octavo::cpu
