// A tile kept in shared memory to save registers. Each thread touches only its own patch.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/quantize/patch.cuh"

namespace octavo::cuda {

template <typename T>
class SharedTile {
 public:
  /// Starts to copy a tile with aligned rows of whole chunks. Outside the view it is zero.
  __device__ void start_loading(const TiledView& tiled, Element tile) {
    const Element at = PatchIndex::own().origin(tile);
    // A constant count of rows halves the instructions.
    if (tiled.is_whole(tile)) return start_loading(tiled.view, at, kChunkLength);
    start_loading(tiled.view, at, rows_inside(tiled.view, at));
  }

  __device__ Chunk<T> get(int row) const {
    Chunk<T> chunk;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint4 four = pieces_[row][piece][threadIdx.x];
      memcpy(&chunk.words[4 * piece], &four, sizeof(four));
    }
    return chunk;
  }

  __device__ Patch<T> get() const {
    Patch<T> patch;
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) patch.rows[row] = get(row);
    return patch;
  }

  __device__ void put(int row, const Chunk<T>& chunk) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const std::uint32_t* const words = &chunk.words[4 * piece];
      pieces_[row][piece][threadIdx.x] = {words[0], words[1], words[2], words[3]};
    }
  }

  __device__ void put(const Patch<T>& patch) {
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) put(row, patch.rows[row]);
  }

 private:
  static constexpr int kPieces = sizeof(Chunk<T>) / sizeof(uint4);

  __device__ void start_loading(const View& view, Element at, int rows) {
    const T* from = view.at<T>(at.batch, at.row, 0) + at.column;
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row, from += view.strides.row) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        ptx::cp_async(&pieces_[row][piece][threadIdx.x],
                      reinterpret_cast<const uint4*>(from) + piece, row < rows);
      }
    }
  }

  uint4 pieces_[kChunkLength][kPieces][kTileThreads];
};

}  // namespace octavo::cuda
