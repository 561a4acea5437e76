#include <algorithm>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/shared_amax.h"
#include "cpu/strided.h"

namespace octavo::cpu {
namespace {

/// Half a run, so that the columns' amaxes fit the cache beside the values.
constexpr int kRegionColumns = kRunLength / 2;

void find_in_region(const AmaxJob& job, const Region& region, const Kernels& kernels) {
  const View x = slice(job.x, region);
  const int columns = static_cast<int>(region.columns);
  alignas(kCacheLineBytes) float values[kRegionColumns];
  if (job.granularity == Granularity::column) {
    alignas(kCacheLineBytes) float amaxes[kRegionColumns];
    std::fill_n(amaxes, columns, 0.0F);
    for (int row = 0; row < region.rows; ++row) {
      load_row(kernels, x, row, values);
      kernels.amax_each(values, columns, amaxes);
    }
    for (int i = 0; i < columns; ++i) {
      atomic_max(*job.amax.at(region.batch, region.row, region.column + i), amaxes[i]);
    }
  } else {
    for (int row = 0; row < region.rows; ++row) {
      load_row(kernels, x, row, values);
      atomic_max(*job.amax.at(region.batch, region.row + row, region.column),
                 kernels.amax(values, columns, 0.0F));
    }
  }
}

}  // namespace

void find_amax(const AmaxJob& job, const Machine& machine) {
  if (reads_better_transposed(job.x)) {
    return find_amax({job.x.transposed(), transposed(job.granularity), job.amax.transposed()},
                     machine);
  }
  for_each_region({job.x.shape, kTileLength, kRegionColumns}, machine.threads,
                  [&](const Region& region) { find_in_region(job, region, machine.kernels); });
}

}  // namespace octavo::cpu
