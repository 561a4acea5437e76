// Adds the product of the densest features' remainder to their rows of a weight's gradient.
#include "cuda/jobs.h"
#include "cuda/runtime/launch.cuh"
#include "plan/divisor.h"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 256;
/// Each element is a load and then a store, so a thread keeps several in flight.
constexpr int kLinesEach = 8;

/// A line is a row or a column, whichever is contiguous, and threads lie along it.
template <typename Out>
__global__ void __launch_bounds__(kThreads)
    add_rows_kernel(const __grid_constant__ AddRowsJob job, const Shape lines, const bool are_rows,
                    const Divisor blocks_along) {
  const std::int64_t along =
      std::int64_t{blocks_along.remainder(blockIdx.x)} * kThreads + threadIdx.x;
  const std::int64_t first_line = std::int64_t{blocks_along.quotient(blockIdx.x)} * kLinesEach;
  wait_for_earlier_kernels();
  if (along >= lines.columns) return;

  Out* places[kLinesEach];
  float sums[kLinesEach];
#pragma unroll
  for (int i = 0; i < kLinesEach; ++i) {
    const std::int64_t line = min(first_line + i, lines.rows - 1);
    const std::int64_t row = are_rows ? line : along;
    const std::int64_t column = are_rows ? along : line;
    places[i] = job.out.at<Out>(0, job.row_of[row], column);
    sums[i] = to_float(*places[i]) + *job.x.at<float>(0, row, column);
  }
#pragma unroll
  for (int i = 0; i < kLinesEach; ++i) {
    if (first_line + i < lines.rows) *places[i] = from_float<Out>(sums[i]);
  }
}

}  // namespace

void add_rows(const AddRowsJob& job, cudaStream_t stream) {
  const bool are_rows = is_row_major(job.out);
  const Shape lines = are_rows ? job.x.shape : job.x.transposed().shape;
  const std::int64_t blocks_along = ceil_div(lines.columns, kThreads);
  const Grid grid{.blocks = blocks_along * ceil_div(lines.rows, kLinesEach), .threads = kThreads};
  visit_float(job.out.dtype, [&]<typename Out>(Out) {
    launch(add_rows_kernel<Out>, grid, stream, job, lines, are_rows,
           Divisor(static_cast<std::uint32_t>(blocks_along)));
  });
}

}  // namespace octavo::cuda
