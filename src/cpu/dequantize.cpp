#include <algorithm>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/strided.h"
#include "cpu/tile_groups.h"
#include "numerics/wire_format.h"

namespace octavo::cpu {
namespace {

template <typename Out>
void find_real_values(const Kernels& kernels, const View& codes, const TileGroups& scales, int row,
                      float* values) {
  const int columns = static_cast<int>(codes.shape.columns);
  alignas(kCacheLineBytes) float decoded[kTileLength];
  load_row(kernels, codes, row, decoded);
  scales.multiply(row, decoded, values);
  // The plain product is the real value unless it is out of range or NaN, which is rare.
  if (bits_of(kernels.amax(values, columns, 0.0F)) > bits_of(kLargest<Out>)) {
    const Factors factors = scales.along(row);
    for (int i = 0; i < columns; ++i) values[i] = real_value<Out>(decoded[i], factors[i]);
  }
}

void find_wire_values(const View& codes, float multiplier, int row, float* values) {
  const auto* bytes = codes.at<std::uint8_t>(0, row, 0);
  const int columns = static_cast<int>(codes.shape.columns);
  visit_fp8(codes.dtype, [&]<typename T>(T) {
    for (int i = 0; i < columns; ++i) values[i] = wire_value(wire_number<T>(bytes[i]), multiplier);
  });
}

/// Where the values of a tile's row go. With `starts`, the region may be shorter than the row.
Region destination(const DequantizeJob& job, const Region& tile, int row) {
  if (job.starts == nullptr) return {tile.batch, tile.row + row, tile.column, 1, tile.columns};
  const std::int64_t* start = job.starts + tile.batch * (job.codes.shape.rows + 1) + tile.row + row;
  const std::int64_t end = std::min(start[1], job.out.shape.columns);
  const std::int64_t begin = std::min(start[0] + tile.column, end);
  return {tile.batch, 0, begin, 1, std::min(tile.columns, end - begin)};
}

template <typename Out>
void dequantize_tile(const DequantizeJob& job, const Region& tile, const Kernels& kernels) {
  const TileGroups scales = TileGroups::read(job.scales, tile);

  View codes = slice(job.codes, tile);
  alignas(kCacheLineBytes) std::uint8_t staging[kTileLength * kTileLength];
  if (!is_row_major(codes)) {
    const View rows = View::contiguous(staging, codes.dtype, codes.shape);
    move_codes(kernels, codes, rows);
    codes = rows;
  }

  alignas(kCacheLineBytes) float values[kTileLength];
  for (int row = 0; row < tile.rows; ++row) {
    if (const int ahead = row + kPrefetchRows; ahead < tile.rows) {
      prefetch_row(codes, ahead);
      prefetch_row(slice(job.out, destination(job, tile, ahead)), 0);
    }
    if (job.from_wire) {
      find_wire_values(codes, scales.along(row)[0], row, values);
    } else {
      find_real_values<Out>(kernels, codes, scales, row, values);
    }
    store_row(kernels, values, slice(job.out, destination(job, tile, row)), 0);
  }
}

}  // namespace

void dequantize(const DequantizeJob& job, const Machine& machine) {
  visit_float(job.out.dtype, [&]<typename Out>(Out) {
    for_each_region({job.codes.shape}, machine.threads,
                    [&](const Region& tile) { dequantize_tile<Out>(job, tile, machine.kernels); });
  });
}

}  // namespace octavo::cpu
