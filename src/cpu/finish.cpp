#include "cpu/finish.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <span>

#include "cpu/shared_amax.h"
#include "cpu/strided.h"
#include "numerics/scale_rule.h"

namespace octavo::cpu {

void finish_block(const GemmJob& job, const Region& block, float* sums, int stride,
                  const Kernels& kernels) {
  const Finish& finish = job.finish;
  const View out = slice(job.out, block);
  const auto columns = static_cast<int>(block.columns);
  float amax = 0;
  for (int row = 0; row < block.rows; ++row, sums += stride) {
    const std::span values(sums, columns);
    if (finish.residual.data != nullptr) {
      float residual[kRunLength];
      load_row(kernels, slice(finish.residual, block), row, residual);
      std::ranges::transform(values, residual, sums, std::plus{});
    }
    if (finish.activation) {
      visit_activation<Activation::relu>(*finish.activation, [&]<Activation Kind>() {
        for (float& value : values) value = activate<Kind>(value).value;
      });
    }
    if (finish.amax != nullptr) amax = kernels.amax(sums, columns, amax);
    if (finish.out_scale == nullptr) {
      store_row(kernels, sums, out, row);
      continue;
    }
    const float multiplier = 1.0F / *finish.out_scale;
    if (finish.marks_infinities()) std::ranges::transform(values, sums, infinity_to_nan);
    kernels.encode(sums, {&multiplier, true}, columns, out.dtype, out.at<std::uint8_t>(0, row, 0));
  }
  if (finish.amax != nullptr) raise_shared(*finish.amax, amax);
}

}  // namespace octavo::cpu
