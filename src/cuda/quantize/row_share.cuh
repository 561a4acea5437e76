// Which part of which row a thread takes, under a RowCastPlan.
//
// A warp takes one unbroken run of a row, or several short rows. Within the run, lane l holds the
// pieces l, l + lanes, l + 2 lanes and so on, so that its accesses coalesce.
#pragma once

#include <cstdint>

#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/cast_jobs.h"
#include "plan/divisor.h"
#include "plan/layout.h"

namespace octavo::cuda {

struct RowShare {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t first_piece;
  int lanes;
  /// Threads past the last row still take part in shuffles and barriers.
  bool exists;
};

class RowSpread {
 public:
  RowSpread(Shape shape, const RowCastPlan& plan)
      : rows_(shape.rows),
        stacked_rows_(shape.batches * shape.rows),
        blocks_per_row_(static_cast<std::uint32_t>(plan.blocks_per_row)),
        grid_{.blocks = ceil_div(stacked_rows_, plan.rows_per_block) * plan.blocks_per_row,
              .threads = dim3(plan.threads_per_row, plan.rows_per_block)} {}

  Grid grid() const { return grid_; }

  __device__ RowShare own(std::uint32_t block, int pieces_per_thread) const {
    const std::int64_t stacked =
        std::int64_t{blocks_per_row_.quotient(block)} * blockDim.y + threadIdx.y;
    const std::uint32_t lane = threadIdx.x % kWarpThreads;
    const std::int64_t run =
        std::int64_t{blocks_per_row_.remainder(block)} * blockDim.x + (threadIdx.x - lane);
    std::int64_t batch = 0;
    if (rows_ != stacked_rows_) batch = rows_ == 1 ? stacked : stacked / rows_;
    return {batch, stacked - batch * rows_, run * pieces_per_thread + lane,
            min(static_cast<int>(blockDim.x), int{kWarpThreads}), stacked < stacked_rows_};
  }

 private:
  std::int64_t rows_;
  std::int64_t stacked_rows_;
  Divisor blocks_per_row_;
  Grid grid_;
};

}  // namespace octavo::cuda
