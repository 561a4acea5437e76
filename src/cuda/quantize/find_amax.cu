// The first of two passes, for groups that span tiles. A maximum doesn't depend on the order of
// the atomics, so the result repeats.
#include "cuda/jobs.h"
#include "cuda/quantize/tile_lines.cuh"

namespace octavo::cuda {
namespace {

__device__ void raise(float* amax, float magnitude) {
  atomicMax(reinterpret_cast<std::uint32_t*>(amax), bits_of(magnitude));
}

template <typename In>
__global__ void __launch_bounds__(kTileThreads)
    find_amax_kernel(const __grid_constant__ AmaxJob job) {
  __shared__ LineReduction reduction;
  __shared__ std::uint32_t tile_amax;
  const Element tile = tile_origin(job.x.shape);
  const PatchIndex index = PatchIndex::own();
  if (threadIdx.x == 0) tile_amax = 0;
  __syncthreads();

  wait_for_earlier_kernels();
  Patch<In> x = Patch<In>::load(job.x, index.origin(tile));
  const auto value = [&](int row, int column) { return x.rows[row][column]; };
  if (job.granularity == Granularity::column) {
    x.keep_packed();
    reduction.put(index.across, index.down, line_amaxes<false>(value));
  } else {
    x.keep_packed();
    const PatchLines amax = line_amaxes<true>(value);
    if (job.granularity == Granularity::row) {
      reduction.put(index.down, index.across, amax);
    } else {
      raise_to_warp_amax(tile_amax, amax);
    }
  }
  __syncthreads();

  const int line = static_cast<int>(threadIdx.x);
  const Element at = line_origin(tile, lines_are_rows(job.granularity), line);
  if (job.granularity == Granularity::tensor) {
    if (line == 0) raise(job.amax.data, float_from_bits(tile_amax));
  } else if (line < kTileLength && is_inside(at, job.x.shape)) {
    raise(job.amax.at(at.batch, at.row, at.column),
          reduction.combine(line, [](float a, float b) { return ptx::max_or_nan(a, b); }));
  }
}

}  // namespace

void find_amax(const AmaxJob& job, cudaStream_t stream) {
  visit_float(job.x.dtype, [&]<typename In>(In) {
    launch(find_amax_kernel<In>, tile_grid(job.x.shape), stream, job);
  });
}

}  // namespace octavo::cuda
