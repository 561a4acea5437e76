#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/strided.h"

namespace octavo::cpu {

void sum_rows(const View& x, const View& out, const Groups& groups, const Machine& machine) {
  const auto sum_strip = [&](const Region& strip, int) {
    const std::int64_t begin = groups ? groups.by_index[strip.batch].first_tile : 0;
    const std::int64_t end = groups ? begin + groups.by_index[strip.batch].tiles() : x.shape.rows;
    float sums[kTileLength] = {};
    for (std::int64_t row = begin; row < end; ++row) {
      for (int i = 0; i < strip.columns; ++i) sums[i] += *x.at<float>(0, row, strip.column + i);
    }
    store_row(machine.kernels, sums, slice(out, strip), 0);
  };
  share_regions({out.shape}, workers_for(x.shape.elements(), machine.threads), sum_strip);
}

}  // namespace octavo::cpu
