// Dequantizes a sparse matrix into a dense one.
#include "cuda/jobs.h"
#include "cuda/quantize/chunk.cuh"
#include "cuda/quantize/row_share.cuh"
#include "cuda/sparse/choice.cuh"

namespace octavo::cuda {
namespace {

template <typename Out>
__global__ void __launch_bounds__(kMaxRowCastThreads)
    expand_kernel(const __grid_constant__ ExpandJob job, const __grid_constant__ RowSpread spread,
                  const int chunks_per_thread) {
  const SparseMatrix& x = job.x;
  const auto [batch, row, first_chunk, lanes, exists] = spread.own(blockIdx.x, chunks_per_thread);
  wait_for_earlier_kernels();
  if (!exists) return;
  const float scale = *x.scales.at(batch, row, 0);
  for (int i = 0; i < chunks_per_thread; ++i) {
    const std::int64_t column = (first_chunk + i * lanes) * kChunkLength;
    const int count = count_inside(column, x.shape.columns, kChunkLength);
    if (count <= 0) return;
    const std::uint32_t nibbles = *x.metadata.at(batch * x.shape.rows + row, column);
    const auto codes = Chunk<E4M3>::gather(x.codes.at<E4M3>(batch, row, 0) + column / 2, 1,
                                           ceil_div(count, kSparseGroup) * kSparseKept);
    Chunk<Out>::from([&](int at) {
      const int group = at / kSparseGroup;
      const auto [first, second] = KeptPlaces::of(nibbles, group);
      const std::uint32_t place = at % kSparseGroup;
      if (place == first) return real_value<Out>(codes[2 * group], scale);
      return place == second ? real_value<Out>(codes[2 * group + 1], scale) : 0.0F;
    }).store(job.out.at<Out>(batch, row, 0) + column, count);
  }
}

}  // namespace

void expand(const ExpandJob& job, cudaStream_t stream) {
  const RowCastPlan plan = plan_row_cast(job.out.shape, job.out.dtype, false);
  const RowSpread spread(job.out.shape, plan);
  visit_float(job.out.dtype, [&]<typename Out>(Out) {
    launch(expand_kernel<Out>, spread.grid(), stream, job, spread, plan.chunks_per_thread);
  });
}

}  // namespace octavo::cuda
