// One block turns offsets into the tables that the casts and the products follow.
#include <cub/block/block_scan.cuh>

#include "cuda/jobs.h"
#include "cuda/runtime/launch.cuh"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kGroupsEach = ceil_div(kMaxGroups + 1, kThreads);

/// The last group that starts at `tile` or before. An empty one starts where the next does.
__device__ int group_of(int tile, const int* first_tiles, int last) {
  int first = 0;
  while (first < last) {
    const int middle = (first + last + 1) / 2;
    if (first_tiles[middle] <= tile) {
      first = middle;
    } else {
      last = middle - 1;
    }
  }
  return first;
}

__global__ void __launch_bounds__(kThreads) lay_out_groups_kernel(const GroupJob job) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scans[2];
  __shared__ int first_tiles[kMaxGroups + 1];
  const Groups& groups = job.groups;
  const int own = static_cast<int>(threadIdx.x) * kGroupsEach;
  wait_for_earlier_kernels();

  int ends[kGroupsEach];
#pragma unroll
  for (int i = 0; i < kGroupsEach; ++i) {
    const std::int64_t end = own + i < groups.count ? job.offsets[own + i] : job.rows;
    ends[i] = static_cast<int>(std::clamp<std::int64_t>(end, 0, job.rows));
  }
  int begins[kGroupsEach];
  Scan(scans[0]).ExclusiveScan(ends, begins, 0, ::cuda::maximum<>{});

  int tiles[kGroupsEach];
#pragma unroll
  for (int i = 0; i < kGroupsEach; ++i) {
    ends[i] = max(ends[i], begins[i]);
    tiles[i] = ceil_div(ends[i] - begins[i], kTileLength);
  }
  Scan(scans[1]).ExclusiveSum(tiles, tiles);

#pragma unroll
  for (int i = 0; i < kGroupsEach; ++i) {
    if (own + i > groups.count) break;
    groups.by_index[own + i] = {own + i, tiles[i], begins[i], ends[i]};
    first_tiles[own + i] = tiles[i];
  }
  __syncthreads();
  for (int tile = static_cast<int>(threadIdx.x); tile < groups.tiles; tile += kThreads) {
    groups.by_tile[tile] = groups.by_index[group_of(tile, first_tiles, groups.count)];
  }
}

}  // namespace

void lay_out_groups(const GroupJob& job, cudaStream_t stream) {
  launch(lay_out_groups_kernel, {.threads = kThreads}, stream, job);
}

}  // namespace octavo::cuda
