// A tile's contribution to the amax of groups that span tiles.
#pragma once

#include "cuda/quantize/tile_lines.cuh"

namespace octavo::cuda {

/// Writes the amax of each of a patch's eight lines to `shared`. `row_at` gives the patch's rows.
template <bool LinesAreRows, typename Rows>
__device__ void measure_lines(const Rows& row_at, LineReduction& shared) {
  const auto [down, across] = PatchIndex::own();
  PatchLines lines;
  if constexpr (LinesAreRows) {
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) {
      lines[row] = float_from_bits(Magnitudes(row_at(row)).largest_bits());
    }
    shared.put(down, across, lines);
  } else {
    Magnitudes columns(row_at(0));
#pragma unroll
    for (int row = 1; row < kChunkLength; ++row) columns.raise(row_at(row));
#pragma unroll
    for (int column = 0; column < kChunkLength; ++column) lines[column] = columns[column];
    shared.put(across, down, lines);
  }
}

/// All threads call this, and the first 128 each raise the amax of a line. A maximum doesn't depend
/// on the order of the atomics, so the result is deterministic.
template <typename Rows>
__device__ void raise_line_amax(const Rows& row_at, Element tile, Shape shape,
                                Granularity granularity, const ScaleMap& amax,
                                LineReduction& shared) {
  if (lines_are_rows(granularity)) {
    measure_lines<true>(row_at, shared);
  } else {
    measure_lines<false>(row_at, shared);
  }
  __syncthreads();

  const int line = static_cast<int>(threadIdx.x);
  if (line >= kTileLength) return;
  const Element at = line_origin(tile, lines_are_rows(granularity), line);
  const std::uint32_t bits = magnitude_bits(shared.largest(line));
  if (granularity == Granularity::tensor) {
    const std::uint32_t warp_bits = __reduce_max_sync(kWholeWarp, bits);
    if (ptx::lane() == 0) atomic_max(amax.data, warp_bits);
  } else if (is_inside(at, shape)) {
    atomicMax(reinterpret_cast<std::uint32_t*>(amax.at(at.batch, at.row, at.column)), bits);
  }
}

}  // namespace octavo::cuda
