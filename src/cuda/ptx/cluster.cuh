// Thread block clusters. A launch without clusters has clusters of one block.
#pragma once

#include <cstdint>
#include <cuda/ptx>

namespace octavo::cuda::ptx {

__device__ inline std::uint32_t rank_in_cluster() {
  return ::cuda::ptx::get_sreg_cluster_ctarank();
}
__device__ inline std::uint32_t cluster_index() { return ::cuda::ptx::get_sreg_clusterid_x(); }

/// A barrier over all threads of the cluster, in two halves. It orders no memory but the
/// initialisation of barriers.
__device__ inline void cluster_arrive() {
  ::cuda::ptx::barrier_cluster_arrive(::cuda::ptx::sem_relaxed);
}
__device__ inline void cluster_wait() { ::cuda::ptx::barrier_cluster_wait(); }

__device__ inline void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

}  // namespace octavo::cuda::ptx
