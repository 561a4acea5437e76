#include "cuda/jobs.h"
#include "cuda/quantize/patch.cuh"

namespace octavo::cuda {
namespace {

template <Fp8 In, typename Out>
__global__ void __launch_bounds__(kTileThreads)
    dequantize_kernel(const __grid_constant__ View codes, const __grid_constant__ ScaleMap scales,
                      const __grid_constant__ View out) {
  const Element at = PatchIndex::own().origin(tile_origin(codes.shape));
  const int rows = count_inside(at.row, codes.shape.rows, kChunkLength);
  const int columns = count_inside(at.column, codes.shape.columns, kChunkLength);
  wait_for_earlier_kernels();
  if (rows <= 0 || columns <= 0) return;

  const Patch<In> patch = Patch<In>::load(codes, at);
  // Within a patch the scales change along one axis at most.
  const bool by_columns = scales.column_shift == 0 && scales.strides.column != 0;
  float line_scales[kChunkLength];
#pragma unroll
  for (int line = 0; line < kChunkLength; ++line) {
    line_scales[line] = by_columns
                            ? *scales.at(at.batch, at.row, at.column + min(line, columns - 1))
                            : *scales.at(at.batch, at.row + min(line, rows - 1), at.column);
  }
#pragma unroll
  for (int row = 0; row < kChunkLength; ++row) {
    if (row >= rows) break;
    Chunk<Out>::from([&](int column) {
      const float scale = by_columns ? line_scales[column] : line_scales[row];
      return real_value<Out>(patch.rows[row][column], scale);
    }).store(out.at<Out>(at.batch, at.row + row, 0) + at.column, columns);
  }
}

}  // namespace

void dequantize(const QuantizedView& x, const View& out, cudaStream_t stream) {
  visit_fp8(x.data.dtype, [&]<typename In>(In) {
    visit_float(out.dtype, [&]<typename Out>(Out) {
      launch(dequantize_kernel<In, Out>, tile_grid(out.shape), stream, x.data, ScaleMap::of(x),
             out);
    });
  });
}

}  // namespace octavo::cuda
