// The largest of a word that each thread of a row holds: within a warp, a block and a cluster.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/warp.cuh"
#include "plan/row_cast_plan.h"

namespace octavo::cuda {

/// Lives in shared memory. All threads of the block make each call together.
class RowAmax {
 public:
  /// Early, so that the loads hide the wait for the cluster's other blocks to start.
  __device__ void expect_cluster() {
    if (threadIdx.x == 0) {
      delivered_.init(1);
      ptx::publish_barriers();
    }
    __syncwarp();
    ptx::arrive_in_cluster();
  }

  __device__ std::uint32_t in_block(std::uint32_t own) {
    if (blockDim.x < kWarpThreads) {
#pragma unroll
      for (int distance = 1; distance < kWarpThreads / 2; distance *= 2) {
        if (distance < static_cast<int>(blockDim.x))
          own = max(own, __shfl_xor_sync(kWholeWarp, own, distance));
      }
      return own;
    }
    own = __reduce_max_sync(kWholeWarp, own);
    if (blockDim.x == kWarpThreads) return own;
    const int warps = static_cast<int>(blockDim.x / kWarpThreads);
    std::uint32_t* const row = &of_warps_[threadIdx.y * warps];
    if (ptx::lane() == 0) row[threadIdx.x / kWarpThreads] = own;
    __syncthreads();
    return largest_of(row, warps);
  }

  /// Each block sends its own to all, and none leaves before it has heard from all.
  __device__ std::uint32_t in_cluster(std::uint32_t of_block, int blocks) {
    ptx::wait_for_cluster();
    if (threadIdx.x == 0) delivered_.arrive_expecting(blocks * sizeof(std::uint32_t));
    if (static_cast<int>(threadIdx.x) < blocks) {
      delivered_.send_to(threadIdx.x, &of_blocks_[ptx::rank_in_cluster()], of_block);
    }
    delivered_.wait(0);
    return largest_of(of_blocks_, blocks);
  }

 private:
  __device__ static std::uint32_t largest_of(const std::uint32_t* words, int count) {
    return __reduce_max_sync(kWholeWarp, ptx::lane() < count ? words[ptx::lane()] : 0);
  }

  std::uint32_t of_warps_[kMaxRowCastThreads / kWarpThreads];
  std::uint32_t of_blocks_[kMaxClusterBlocks];
  ptx::Barrier delivered_;
};

}  // namespace octavo::cuda
