// A tile's share in the amax of groups that span tiles.
#pragma once

#include "cuda/quantize/tile_lines.cuh"

namespace octavo::cuda {

/// All threads call this, and the first 128 raise the amax of a line. A maximum doesn't depend on
/// the order of the atomics, so the result repeats.
template <typename In>
__device__ void raise_line_amax(const Patch<In>& x, Element tile, Shape shape,
                                Granularity granularity, const ScaleMap& amax,
                                LineReduction& shared) {
  const auto [down, across] = PatchIndex::own();
  PatchLines lines;
  if (lines_are_rows(granularity)) {
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) {
      lines[row] = float_from_bits(Magnitudes<In>(x.rows[row]).largest_bits());
    }
    shared.put(down, across, lines);
  } else {
    Magnitudes<In> columns;
#pragma unroll
    for (const Chunk<In>& row : x.rows) columns.raise(row);
#pragma unroll
    for (int column = 0; column < kChunkLength; ++column) lines[column] = columns[column];
    shared.put(across, down, lines);
  }
  __syncthreads();

  const int line = static_cast<int>(threadIdx.x);
  if (line >= kTileLength) return;
  const Element at = line_origin(tile, lines_are_rows(granularity), line);
  const std::uint32_t bits = magnitude_bits(shared.largest(line));
  if (granularity == Granularity::tensor) {
    const std::uint32_t warp_bits = __reduce_max_sync(kWholeWarp, bits);
    if (ptx::lane() == 0) raise_shared_amax(amax.data, warp_bits);
  } else if (is_inside(at, shape)) {
    atomicMax(reinterpret_cast<std::uint32_t*>(amax.at(at.batch, at.row, at.column)), bits);
  }
}

}  // namespace octavo::cuda
