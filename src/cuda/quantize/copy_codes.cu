// Transposes FP8 codes, or gives them aligned rows.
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

}  // namespace

void copy_codes(const View& from, const View& to, const Groups& groups, cudaStream_t stream) {
  const TileWalk walk(from.shape, groups);
  launch(groups ? copy_codes_kernel<true> : copy_codes_kernel<false>,
         {.blocks = walk.order().tiles(), .threads = kTileThreads}, stream, TiledView(from),
         TileWriter(to), walk);
}

}  // namespace octavo::cuda
