// Pieces of a row in float32, for the jobs that compute with their values.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "cpu/regions.h"
#include "cpu/strided.h"
#include "numerics/dropout.h"

namespace octavo::cpu {

using Run = std::array<float, kRunLength>;

/// Calls `body(run)` for each piece of a matrix's row, from left to right.
template <typename Body>
void for_each_run(std::int64_t row, std::int64_t columns, const Body& body) {
  for (std::int64_t column = 0; column < columns; column += kRunLength) {
    body(Region{0, row, column, 1, std::min<std::int64_t>(kRunLength, columns - column)});
  }
}

inline Run load_run(const Kernels& kernels, const View& matrix, const Region& run) {
  Run values;
  load_row(kernels, slice(matrix, run), 0, values.data());
  return values;
}

/// Zeroes the dropped ones among the values of a run, which starts at an even column.
inline void drop_out(const Dropout& dropout, const Region& run, float* values) {
  if (!dropout) return;
  const DropoutRow mask = dropout.row(run.row);
  for (int i = 0; i < run.columns; ++i) {
    if (!mask.keeps(static_cast<std::uint32_t>(run.column) + i / 2 * 2, i % 2)) values[i] = 0;
  }
}

}  // namespace octavo::cpu
