// Transposes FP8 codes, gives them aligned rows, or puts their rows in another order.
#include "cuda/jobs.h"
#include "cuda/quantize/tile_walk.cuh"
#include "cuda/quantize/tile_writer.cuh"

namespace octavo::cuda {
namespace {

template <bool Grouped>
__global__ void __launch_bounds__(kTileThreads)
    copy_codes_kernel(const __grid_constant__ TiledView from, const __grid_constant__ TileWriter to,
                      const __grid_constant__ TileWalk walk) {
  __shared__ TileStaging staging;
  wait_for_earlier_kernels();
  const TilePlace tile = walk.own<Grouped>();
  if (tile.exists()) to.write(CodePatch::load(tile.clip(from), tile.read), tile.written, staging);
}

__global__ void __launch_bounds__(kTileThreads)
    order_tokens_kernel(const __grid_constant__ View from, const __grid_constant__ TileWriter to,
                        const __grid_constant__ CastOrder order, const TokenOrder tokens) {
  __shared__ TileStaging staging;
  const Element tile = order.origin(blockIdx.x);
  const Element at = PatchIndex::own().origin(tile);
  const int count = count_inside(at.column, from.shape.columns, kChunkLength);
  wait_for_earlier_kernels();
  CodePatch patch;
#pragma unroll
  for (int row = 0; row < kChunkLength; ++row) {
    const std::int64_t token = tokens.token_at(at.row + row);
    if (token < 0 || count <= 0) continue;
    const E4M3* const codes = from.at<E4M3>(0, token, 0) + at.column;
    patch.rows[row] = count == kChunkLength ? Chunk<E4M3>::load_aligned(codes)
                                            : load_unaligned<E4M3>(codes, 1, count, false);
  }
  to.write(patch, tile, staging);
}

}  // namespace

void order_tokens(const View& from, const View& to, cudaStream_t stream) {
  const CastOrder order(to.shape);
  launch(order_tokens_kernel, {.blocks = order.tiles(), .threads = kTileThreads}, stream, from,
         TileWriter(to), order, TokenOrder(from.shape.rows));
}

void copy_codes(const View& from, const View& to, const Groups& groups, cudaStream_t stream) {
  const TileWalk walk(from.shape, groups);
  launch(groups ? copy_codes_kernel<true> : copy_codes_kernel<false>, walk.grid(), stream,
         TiledView(from), TileWriter(to), walk);
}

}  // namespace octavo::cuda
