// Transposes FP8 codes, or gives them aligned rows.
#include "cuda/jobs.h"
#include "cuda/quantize/tile_writer.cuh"

namespace octavo::cuda {
namespace {

__global__ void __launch_bounds__(kTileThreads)
    copy_codes_kernel(const __grid_constant__ TiledView from, const __grid_constant__ TileWriter to,
                      const __grid_constant__ CastOrder order) {
  __shared__ TileStaging staging;
  const Element tile = order.origin(blockIdx.x);
  wait_for_earlier_kernels();
  to.write(CodePatch::load(from, tile), tile, staging);
}

}  // namespace

void copy_codes(const View& from, const View& to, cudaStream_t stream) {
  const CastOrder order(from.shape);
  launch(copy_codes_kernel, {.blocks = order.tiles(), .threads = kTileThreads}, stream,
         TiledView(from), TileWriter(to), order);
}

}  // namespace octavo::cuda
