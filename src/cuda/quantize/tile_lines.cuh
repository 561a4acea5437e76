// One float for each row of a tile, or for each column, in shared memory.
#pragma once

#include "cuda/quantize/patch.cuh"

namespace octavo::cuda {

/// One float for each row of a patch, or for each column.
struct alignas(16) PatchLines {
  float values[kChunkLength];

  __device__ float& operator[](int line) { return values[line]; }
  __device__ float operator[](int line) const { return values[line]; }
};

struct TileLines {
  PatchLines patches[kPatchesAcross];

  __device__ float& operator[](int line) { return reinterpret_cast<float*>(patches)[line]; }
};

/// Combines what the 16 patches along each line have found, in a fixed order.
class LineReduction {
 public:
  /// `own` covers the lines of patch `patch`, and is number `place` of the 16 along them.
  __device__ void put(int patch, int place, const PatchLines& own) {
    places_[place].lines.patches[patch] = own;
  }

  /// A barrier must stand between `put` and this.
  template <typename Combine>
  __device__ float combine(int line, const Combine& function) {
    float result = places_[0].lines[line];
#pragma unroll
    for (int place = 1; place < kPatchesAcross; ++place) {
      result = function(result, places_[place].lines[line]);
    }
    return result;
  }

 private:
  /// Neighbouring lanes write the same lines in different places. Padding parts their banks.
  struct Place {
    TileLines lines;
    float padding[4];
  };

  Place places_[kPatchesAcross];
};

/// Whether a tile's lines are its rows. Where one scale covers the tile, either would do.
constexpr bool lines_are_rows(Granularity granularity) {
  return granularity != Granularity::column && granularity != Granularity::column_tile;
}

/// The first element of a tile's row or column.
constexpr Element line_origin(Element tile, bool is_row, int line) {
  return {tile.batch, tile.row + (is_row ? line : 0), tile.column + (is_row ? 0 : line)};
}

constexpr bool is_inside(Element element, Shape shape) {
  return element.row < shape.rows && element.column < shape.columns;
}

/// The largest magnitude of `value(row, column)` in each of a patch's lines. NaN is the largest.
template <bool LinesAreRows, typename Value>
__device__ PatchLines line_amaxes(const Value& value) {
  PatchLines amax{};
#pragma unroll
  for (int row = 0; row < kChunkLength; ++row) {
#pragma unroll
    for (int column = 0; column < kChunkLength; ++column) {
      float& line = amax[LinesAreRows ? row : column];
      line = ptx::max_or_nan(line, fabsf(value(row, column)));
    }
  }
  return amax;
}

/// Raises `bits`, in shared memory, to the largest of all the warp's lines.
__device__ inline void raise_to_warp_amax(std::uint32_t& bits, const PatchLines& amax) {
  std::uint32_t own = 0;
#pragma unroll
  for (const float line : amax.values) own = max(own, bits_of(line));
  own = __reduce_max_sync(kWholeWarp, own);
  if (ptx::lane() == 0) atomicMax(&bits, own);
}

}  // namespace octavo::cuda
