#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/strided.h"

namespace octavo::cpu {

void sum_rows(const View& x, const View& out, const Machine& machine) {
  const auto sum_strip = [&](const Region& strip, int) {
    float sums[kTileLength] = {};
    for (std::int64_t row = 0; row < x.shape.rows; ++row) {
      for (int i = 0; i < strip.columns; ++i) sums[i] += *x.at<float>(0, row, strip.column + i);
    }
    store_row(machine.kernels, sums, slice(out, strip), 0);
  };
  share_regions({out.shape}, workers_for(x.shape.elements(), machine.threads), sum_strip);
}

}  // namespace octavo::cpu
