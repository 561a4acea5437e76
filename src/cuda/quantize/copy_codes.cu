// Transposes FP8 codes, or gives them aligned rows.
#include "cuda/jobs.h"
#include "cuda/quantize/patch.cuh"

namespace octavo::cuda {
namespace {

__global__ void __launch_bounds__(kTileThreads)
    copy_codes_kernel(const __grid_constant__ View from, const __grid_constant__ View to) {
  const Element at = PatchIndex::own().origin(tile_origin(from.shape));
  wait_for_earlier_kernels();
  // The codes are only moved, so either format serves for both.
  Patch<E4M3>::load(from, at).store(to, at);
}

}  // namespace

void copy_codes(const View& from, const View& to, cudaStream_t stream) {
  launch(copy_codes_kernel, tile_grid(from.shape), stream, from, to);
}

}  // namespace octavo::cuda
