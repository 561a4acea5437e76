// Adds a rank-one update to dW for each outlier. Usually there is none, so the grid is one wave of
// persistent blocks, which read the masks once and exit.
#include <algorithm>

#include "cuda/jobs.h"
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/launch.cuh"
#include "numerics/formats.h"
#include "plan/cast_order.h"

namespace octavo::cuda {
namespace {

/// A thread sums every 16th row and column of a tile, so that a warp's accesses coalesce.
constexpr int kThreadsAcross = 16;
constexpr int kThreads = kThreadsAcross * kThreadsAcross;
constexpr int kLinesPerThread = kTileLength / kThreadsAcross;
constexpr int kBlocksPerProcessor = 2;
static_assert(kThreads == 2 * kTileLength, "a thread fetches a value of either operand");

using Sums = float[kLinesPerThread][kLinesPerThread];

__device__ bool has_outliers(const Outliers& outliers, Interval masks) {
  std::uint32_t any = 0;
  for (std::int64_t index = masks.begin + threadIdx.x; index < masks.end; index += kThreads) {
    any |= outliers.masks[index];
  }
  return __syncthreads_or(any != 0 ? 1 : 0) != 0;
}

/// The first half of the threads fetch a's value for a row of the tile, the others b's for a
/// column.
__device__ float fetch_value(const AddOutliersJob& job, Element tile, std::int64_t place) {
  const bool is_row = threadIdx.x < kTileLength;
  const View& codes = is_row ? job.a : job.b;
  const std::int64_t line = (is_row ? tile.row : tile.column) + threadIdx.x % kTileLength;
  if (line >= codes.shape.rows) return 0;
  const float scale = (is_row ? job.a_scales : job.b_scales).value(0, line, place);
  const float value = to_float(*codes.at<E4M3>(0, line, place)) * scale;
  return is_row ? value * job.outliers.excess[place] : value;
}

/// Adds one outlier's outer product. All threads call this together. `values` is in shared memory.
__device__ void add_outer_product(float own, float (&values)[kThreads], Sums& sums) {
  __syncthreads();
  values[threadIdx.x] = own;
  __syncthreads();
  const float* const a = values + threadIdx.x / kThreadsAcross;
  const float* const b = values + kTileLength + threadIdx.x % kThreadsAcross;
#pragma unroll
  for (int i = 0; i < kLinesPerThread; ++i) {
#pragma unroll
    for (int j = 0; j < kLinesPerThread; ++j) {
      sums[i][j] = fmaf(a[i * kThreadsAcross], b[j * kThreadsAcross], sums[i][j]);
    }
  }
}

/// Sums the outliers in token order, for determinism. Each warp reads 32 masks at a time.
__device__ void sum_outliers(const AddOutliersJob& job, Element tile, Interval masks, Sums& sums) {
  __shared__ float values[kThreads];
  for (std::int64_t first = masks.begin; first < masks.end; first += kWarpThreads) {
    const std::int64_t index = first + ptx::lane();
    const std::uint32_t own = index < masks.end ? job.outliers.masks[index] : 0;
    for (unsigned lanes = __ballot_sync(kWholeWarp, own != 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(static_cast<int>(lanes)) - 1;
      for (unsigned mask = __shfl_sync(kWholeWarp, own, lane); mask != 0; mask &= mask - 1) {
        const std::int64_t place =
            (first + lane) * Outliers::kTokensPerMask + __ffs(static_cast<int>(mask)) - 1;
        add_outer_product(fetch_value(job, tile, place), values, sums);
      }
    }
  }
}

template <typename Out>
__device__ void add_to_tile(const View& out, Element tile, const Sums& sums) {
  const std::int64_t column = tile.column + threadIdx.x % kThreadsAcross;
#pragma unroll
  for (int i = 0; i < kLinesPerThread; ++i) {
    const std::int64_t row = tile.row + threadIdx.x / kThreadsAcross + i * kThreadsAcross;
    if (row >= out.shape.rows) break;
    Out* const first = out.at<Out>(tile.batch, row, 0) + column;
    const auto is_inside = [&](int j) { return column + j * kThreadsAcross < out.shape.columns; };
    // All of a row's loads come before its first store, or each would wait for the one before.
    Out values[kLinesPerThread] = {};
#pragma unroll
    for (int j = 0; j < kLinesPerThread; ++j) {
      if (is_inside(j)) values[j] = first[j * kThreadsAcross];
    }
#pragma unroll
    for (int j = 0; j < kLinesPerThread; ++j) {
      if (is_inside(j))
        first[j * kThreadsAcross] = from_float<Out>(to_float(values[j]) + sums[i][j]);
    }
  }
}

/// `out` is row-major.
template <typename Out>
__global__ void __launch_bounds__(kThreads, kBlocksPerProcessor)
    add_outliers_kernel(const __grid_constant__ AddOutliersJob job,
                        const __grid_constant__ CastOrder order) {
  wait_for_earlier_kernels();
  if (!has_outliers(job.outliers, {0, job.outliers.tiles * Outliers::kMasksPerTile})) return;
  for (std::int64_t index = blockIdx.x; index < order.tiles(); index += gridDim.x) {
    const Element tile = order.origin(static_cast<std::uint32_t>(index));
    const Interval masks = job.masks_of(tile.batch);
    if (job.groups && !has_outliers(job.outliers, masks)) continue;
    Sums sums = {};
    sum_outliers(job, tile, masks, sums);
    add_to_tile<Out>(job.out, tile, sums);
  }
}

}  // namespace

void add_outliers(const AddOutliersJob& given, int processors, cudaStream_t stream) {
  const AddOutliersJob job = is_row_major(given.out) ? given : given.transposed();
  const CastOrder order(job.out.shape);
  const Grid grid{.blocks = std::min<std::int64_t>(order.tiles(), kBlocksPerProcessor * processors),
                  .threads = kThreads};
  visit_float(job.out.dtype, [&]<typename Out>(Out) {
    launch(add_outliers_kernel<Out>, grid, stream, job, order);
  });
}

}  // namespace octavo::cuda
