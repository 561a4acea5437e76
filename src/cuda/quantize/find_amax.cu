// The amax pass of a two-pass cast, for groups too large to stay on the chip.
#include "cuda/jobs.h"
#include "cuda/quantize/tile_amax.cuh"

namespace octavo::cuda {
namespace {

template <typename In>
__global__ void __launch_bounds__(kTileThreads)
    find_amax_kernel(const __grid_constant__ AmaxJob job, const __grid_constant__ TiledView x,
                     const __grid_constant__ CastOrder order) {
  __shared__ LineReduction shared;
  // Walk backwards, so that the second pass starts on what this one leaves in the cache.
  const Element tile = order.origin(gridDim.x - 1 - blockIdx.x);
  wait_for_earlier_kernels();
  const Patch<In> patch = Patch<In>::load(x, tile);
  raise_line_amax([&](int row) { return patch.rows[row]; }, tile, job.x.shape, job.granularity,
                  job.amax, shared);
}

}  // namespace

void find_amax(const AmaxJob& job, cudaStream_t stream) {
  const CastOrder order(job.x.shape);
  visit_float(job.x.dtype, [&]<typename In>(In) {
    launch(find_amax_kernel<In>, {.blocks = order.tiles(), .threads = kTileThreads}, stream, job,
           TiledView(job.x), order);
  });
}

}  // namespace octavo::cuda
