#include <algorithm>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/strided.h"

namespace octavo::cpu {
namespace {

/// The next row is fetched while this one is encoded, in pieces that don't flood the load queue.
constexpr int kPieceLength = 256;

void cast_row(const RowCastJob& job, std::int64_t batch, std::int64_t row, const Kernels& kernels) {
  const CastForm& form = job.form;
  const std::int64_t columns = job.x.shape.columns;
  alignas(kCacheLineBytes) float values[kRunLength];
  const auto run_length = [&](std::int64_t column) {
    return static_cast<int>(std::min<std::int64_t>(kRunLength, columns - column));
  };
  const auto load_run = [&](std::int64_t column) {
    load_row(kernels, slice(job.x, {batch, row, column, 1, run_length(column)}), 0, values);
  };

  float amax = 0;
  for (std::int64_t column = 0; column < columns; column += kRunLength) {
    load_run(column);
    amax = kernels.amax(values, run_length(column), amax);
  }
  const Scaling scaling = form.rule(amax);
  *form.scales.at(batch, row, 0) = scaling.scale;

  const std::int64_t next_row = std::min(row + 1, job.x.shape.rows - 1);
  for (std::int64_t column = 0; column < columns; column += kRunLength) {
    if (columns > kRunLength) load_run(column);  // a shorter row is still in `values`
    const int length = run_length(column);
    for (int first = 0; first < length; first += kPieceLength) {
      const int count = std::min(kPieceLength, length - first);
      prefetch_row(slice(job.x, {batch, next_row, column + first, 1, count}), 0);
      kernels.encode(values + first, {&scaling.multiplier, true}, count, form.codes.dtype,
                     form.codes.at<std::uint8_t>(batch, row, column + first));
    }
  }
}

}  // namespace

void cast_rows(const RowCastJob& job, const Machine& machine) {
  const Shape shape = job.x.shape;
  const Grid bands{shape, ceil_div<std::int64_t>(kRunLength, shape.columns), shape.columns};
  for_each_region(bands, machine.threads, [&](const Region& band) {
    for (std::int64_t row = band.row; row < band.row + band.rows; ++row) {
      cast_row(job, band.batch, row, machine.kernels);
    }
  });
}

}  // namespace octavo::cpu
