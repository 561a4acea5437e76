// Converts floats tile by tile. A column-major input is read as it lies, and each patch is
// transposed in registers. Two lanes then fill a sector of the output between them.
#include "cuda/jobs.h"
#include "cuda/quantize/patch.cuh"
#include "plan/convert_job.h"

namespace octavo::cuda {
namespace {

template <typename In, bool Transposes>
__global__ void __launch_bounds__(kTileThreads)
    convert_kernel(const __grid_constant__ ConvertJob job, const __grid_constant__ TiledView from,
                   const __grid_constant__ CastOrder order) {
  const Element tile = order.origin(blockIdx.x);
  const Element read = PatchIndex::own().origin(tile);
  const Element at = Transposes ? read.transposed() : read;
  const int rows = rows_inside(job.to, at);
  const int columns = count_inside(at.column, job.to.shape.columns, kChunkLength);

  wait_for_earlier_kernels();
  const Patch<In> x = Patch<In>::load(from, tile);
  const float factor = job.factor();
  visit_float(job.to.dtype, [&]<typename Out>(Out) {
    Out* to = job.to.at<Out>(at.batch, at.row, 0) + at.column;
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row, to += job.to.strides.row) {
      if (row >= rows) break;
      const auto value = [&](int i) {
        return (Transposes ? x.rows[i][row] : x.rows[row][i]) * factor;
      };
      Chunk<Out>::from(value).store(to, columns);
    }
  });
}

}  // namespace

void convert(const ConvertJob& job, cudaStream_t stream) {
  const bool transposes = reads_better_transposed(job.from);
  const TiledView from(transposes ? job.from.transposed() : job.from);
  const CastOrder order(from.view.shape);
  visit_float(job.from.dtype, [&]<typename In>(In) {
    launch(transposes ? convert_kernel<In, true> : convert_kernel<In, false>,
           {.blocks = order.tiles(), .threads = kTileThreads}, stream, job, from, order);
  });
}

}  // namespace octavo::cuda
