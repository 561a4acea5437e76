#include <algorithm>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/strided.h"
#include "cpu/tiles.h"

namespace octavo::cpu {
namespace {

void clear_codes(const View& codes) {
  const View lines = is_row_major(codes) ? codes : codes.transposed();
  for (std::int64_t line = 0; line < lines.shape.rows; ++line) {
    std::fill_n(lines.at<std::uint8_t>(0, line, 0), lines.shape.columns, 0);
  }
}

}  // namespace

void copy_codes(const View& from, const View& to, const Groups& groups, const Machine& machine) {
  for_each_tile(from.shape, groups, machine.threads, [&](const TilePlace& place) {
    const View tile = slice(to, place.to);
    const std::int64_t rows = place.from.rows;
    const std::int64_t columns = place.from.columns;
    move_codes(machine.kernels, slice(from, place.from), slice(tile, {0, 0, 0, rows, columns}));
    if (rows < place.to.rows) clear_codes(slice(tile, {0, rows, 0, place.to.rows - rows, columns}));
  });
}

}  // namespace octavo::cpu
