// A block's place in its cluster. A launch without clusters has clusters of one.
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
__device__ inline void arrive_in_cluster() {
  ::cuda::ptx::barrier_cluster_arrive(::cuda::ptx::sem_relaxed);
}
__device__ inline void wait_for_cluster() { ::cuda::ptx::barrier_cluster_wait(); }

__device__ inline void sync_cluster() {
  arrive_in_cluster();
  wait_for_cluster();
}

}  // namespace octavo::cuda::ptx
