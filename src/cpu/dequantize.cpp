#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/strided.h"
#include "cpu/tile_groups.h"

namespace octavo::cpu {
namespace {

template <typename Out>
void dequantize_tile(const QuantizedView& x, const View& out, const Region& tile,
                     const Kernels& kernels) {
  const int columns = static_cast<int>(tile.columns);
  const TileGroups scales = TileGroups::read(ScaleMap::of(x), tile);
  const View target = slice(out, tile);

  View codes = slice(x.data, tile);
  alignas(kCacheLineBytes) std::uint8_t staging[kTileLength * kTileLength];
  if (!is_row_major(codes)) {
    const View rows = View::contiguous(staging, codes.dtype, codes.shape);
    move_codes(kernels, codes, rows);
    codes = rows;
  }

  alignas(kCacheLineBytes) float decoded[kTileLength];
  alignas(kCacheLineBytes) float values[kTileLength];
  for (int row = 0; row < tile.rows; ++row) {
    prefetch_row(codes, row + kPrefetchRows);
    prefetch_row(target, row + kPrefetchRows);
    load_row(kernels, codes, row, decoded);
    scales.multiply(row, decoded, values);
    // The plain product is the real value unless it is out of range or NaN, which is rare.
    if (bits_of(kernels.amax(values, columns, 0.0F)) > bits_of(kLargest<Out>)) {
      const Factors factors = scales.along(row);
      for (int i = 0; i < columns; ++i) values[i] = real_value<Out>(decoded[i], factors[i]);
    }
    store_row(kernels, values, target, row);
  }
}

}  // namespace

void dequantize(const QuantizedView& x, const View& out, const Machine& machine) {
  visit_float(out.dtype, [&]<typename Out>(Out) {
    for_each_region({out.shape}, machine.threads, [&](const Region& tile) {
      dequantize_tile<Out>(x, out, tile, machine.kernels);
    });
  });
}

}  // namespace octavo::cpu
