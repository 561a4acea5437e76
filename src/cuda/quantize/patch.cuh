// A block works on a tile of 128 x 128 elements, and each of its threads on a patch of 8 x 8.
//
// A patch's rows and its columns are both eight elements long, so it can be transposed in
// registers. A warp's patches lie four down and eight across: whichever way they are written,
// neighbouring lanes fill whole 32-byte sectors, and nothing passes through shared memory.
#pragma once

#include <cstdint>

#include "cuda/ptx/warp.cuh"
#include "cuda/quantize/chunk.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/layout.h"

namespace octavo::cuda {

inline constexpr int kPatchesAcross = kTileLength / kChunkLength;
inline constexpr int kTileThreads = kPatchesAcross * kPatchesAcross;

struct Element {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;

  constexpr Element transposed() const { return {batch, column, row}; }
};

inline Grid tile_grid(Shape shape) {
  return {.blocks = scale_shape(shape, Granularity::block).elements(), .threads = kTileThreads};
}

/// The first element of the block's tile.
__device__ inline Element tile_origin(Shape shape) {
  const Shape tiles = scale_shape(shape, Granularity::block);
  const auto across = static_cast<std::uint32_t>(tiles.columns);
  const auto down = static_cast<std::uint32_t>(tiles.rows);
  const std::uint32_t tile_row = blockIdx.x / across;
  const std::uint32_t batch = shape.batches > 1 ? tile_row / down : 0;
  return {batch, std::int64_t{tile_row - batch * down} * kTileLength,
          std::int64_t{blockIdx.x % across} * kTileLength};
}

/// Where the thread's patch lies in its tile, counted in patches.
struct PatchIndex {
  int down;
  int across;

  __device__ static PatchIndex own() {
    constexpr unsigned kWarpAcross = 8;
    constexpr unsigned kWarpsAcross = kPatchesAcross / kWarpAcross;
    const unsigned warp = threadIdx.x / kWarpThreads;
    const unsigned lane = threadIdx.x % kWarpThreads;
    return {
        static_cast<int>(warp / kWarpsAcross * (kWarpThreads / kWarpAcross) + lane / kWarpAcross),
        static_cast<int>(warp % kWarpsAcross * kWarpAcross + lane % kWarpAcross)};
  }

  __device__ Element origin(Element tile) const {
    return {tile.batch, tile.row + down * kChunkLength, tile.column + across * kChunkLength};
  }
};

template <typename T>
struct Patch {
  Chunk<T> rows[kChunkLength];

  /// What lies outside the view is zero.
  __device__ static Patch load(const View& view, Element at) {
    const Window window(view, at);
    const T* from = window.first;
    Patch patch;
    if (window.is_whole_and_aligned) {
#pragma unroll
      for (int row = 0; row < kChunkLength; ++row, from += view.strides.row) {
        patch.rows[row] = Chunk<T>::load_aligned(from);
      }
    } else {
#pragma unroll
      for (int row = 0; row < kChunkLength; ++row, from += view.strides.row) {
        if (row < window.rows)
          patch.rows[row] = gather_row(from, view.strides.column, window.columns);
      }
    }
    return patch;
  }

  /// The view is row-major or, for FP8, column-major. Nothing outside it is written.
  __device__ void store(const View& view, Element at) const {
    if constexpr (Fp8<T>) {
      if (!is_row_major(view)) return transposed().store_rows(view.transposed(), at.transposed());
    }
    store_rows(view, at);
  }

  __device__ void keep_packed() {
#pragma unroll
    for (Chunk<T>& row : rows) row.keep_packed();
  }

 private:
  /// The part of a patch that lies inside a view.
  struct Window {
    T* first;
    int rows;
    int columns;
    bool is_whole_and_aligned;

    __device__ Window(const View& view, Element at)
        : first(view.at<T>(at.batch, at.row, at.column)),
          rows(count_inside(at.row, view.shape.rows, kChunkLength)),
          columns(count_inside(at.column, view.shape.columns, kChunkLength)),
          is_whole_and_aligned(rows == kChunkLength && columns == kChunkLength &&
                               view.strides.column == 1 && Chunk<T>::is_aligned(first) &&
                               Chunk<T>::is_aligned(first + view.strides.row)) {}
  };

  /// Inlined eight times, this rare path would take registers from the common one.
  __device__ __noinline__ static Chunk<T> gather_row(const T* from, std::int64_t stride,
                                                     int count) {
    __builtin_assume(__isGlobal(from));
    return Chunk<T>::gather(from, stride, count);
  }

  __device__ void store_rows(const View& view, Element at) const {
    const Window window(view, at);
    T* to = window.first;
    if (window.is_whole_and_aligned) {
#pragma unroll
      for (int row = 0; row < kChunkLength; ++row, to += view.strides.row)
        rows[row].store_aligned(to);
    } else {
#pragma unroll
      for (int row = 0; row < kChunkLength; ++row, to += view.strides.row) {
        if (row < window.rows) rows[row].store(to, window.columns);
      }
    }
  }

  /// Four squares of 4 x 4 bytes, each by interleaving pairs of rows and then pairs of pairs.
  __device__ Patch transposed() const {
    Patch turned;
#pragma unroll
    for (int square = 0; square < 4; ++square) {
      const Chunk<T>* const from = &rows[square / 2 * 4];
      Chunk<T>* const to = &turned.rows[square % 2 * 4];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint32_t interleave = half == 0 ? 0x5140 : 0x7362;
        const int word = square % 2;
        const std::uint32_t upper =
            __byte_perm(from[0].words[word], from[1].words[word], interleave);
        const std::uint32_t lower =
            __byte_perm(from[2].words[word], from[3].words[word], interleave);
        to[2 * half].words[square / 2] = __byte_perm(upper, lower, 0x5410);
        to[2 * half + 1].words[square / 2] = __byte_perm(upper, lower, 0x7632);
      }
    }
    return turned;
  }
};

}  // namespace octavo::cuda
