// A block's place in its cluster. A launch without clusters has clusters of one.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace octavo::cuda::ptx {

__device__ inline std::uint32_t rank_in_cluster() {
  return ::cuda::ptx::get_sreg_cluster_ctarank();
}
__device__ inline std::uint32_t cluster_index() { return ::cuda::ptx::get_sreg_clusterid_x(); }

/// Waits for all threads of the cluster. It orders no memory but the barriers' initialisation.
__device__ inline void sync_cluster() {
  ::cuda::ptx::barrier_cluster_arrive(::cuda::ptx::sem_relaxed);
  ::cuda::ptx::barrier_cluster_wait();
}

}  // namespace octavo::cuda::ptx
