// Converts floats tile by tile. Input and output are both accessed as they lie. If their layouts
// differ, each patch is transposed in registers, and two lanes fill a sector between them.
#include "cuda/jobs.h"
#include "cuda/quantize/patch.cuh"
#include "plan/convert_job.h"

namespace octavo::cuda {
namespace {

template <typename In>
__device__ void drop_out(const Dropout& dropout, Element at, Patch<In>& x) {
  const auto column = static_cast<std::uint32_t>(at.column);
#pragma unroll
  for (int row = 0; row < kChunkLength; ++row) {
    const DropoutRow mask = dropout.row(at.row + row);
    x.rows[row] = Chunk<In>::from(
        [&](int i) { return mask.keeps(column + i / 2 * 2, i % 2) ? x.rows[row][i] : 0.0F; });
  }
}

/// `job.to` is row-major, and is `from` or its transpose.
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
  Patch<In> x = Patch<In>::load(from, tile);
  const float factor = job.factor();
  if (job.dropout) drop_out(job.dropout, read, x);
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

void convert(const ConvertJob& given, cudaStream_t stream) {
  ConvertJob job = given;
  const bool reads_columns = reads_better_transposed(job.from);
  const bool writes_columns = !is_row_major(job.to);
  if (writes_columns) job.to = job.to.transposed();
  const bool transposes = reads_columns != writes_columns;
  const TiledView from(reads_columns ? job.from.transposed() : job.from);
  const CastOrder order(from.view.shape);
  visit_float(job.from.dtype, [&]<typename In>(In) {
    launch(transposes ? convert_kernel<In, true> : convert_kernel<In, false>,
           {.blocks = order.tiles(), .threads = kTileThreads}, stream, job, from, order);
  });
}

}  // namespace octavo::cuda
