// A consumer warp's place in the ring of stages.
#pragma once

#include "cuda/gemm/config.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class StageReader {
 public:
  using Position = RingPosition<Config::kStages>;

  __device__ StageReader(SharedMemory<Config>& shared, int cluster_size)
      : ring_(shared.stage_ring), b_(shared.b[0]), cluster_size_(cluster_size) {}

  __device__ ptx::MatrixDescriptor b() const { return b_; }
  __device__ void wait() const { ring_.wait_until_full(at_); }
  /// If so, this stands for `wait`.
  __device__ bool has_landed() const { return ring_.is_full(at_); }

  /// Returns the stage that it leaves. Descriptors move on here, while the tensor cores work:
  /// worked out from the slot, they would delay each step's first `wgmma`.
  __device__ Position advance() {
    const Position left = at_;
    at_.advance();
    b_ = b_.moved(Config::kBBytes, at_.last_move());
    return left;
  }

  __device__ int last_move() const { return at_.last_move(); }

  /// Once the tensor cores are done with it. One lane speaks for the warp, to each block that fills
  /// the stage.
  __device__ void release(Position stage) const {
    if (ptx::lane() < cluster_size_) ring_.release_to(stage, ptx::lane());
  }

 private:
  Ring<Config::kStages>& ring_;
  ptx::MatrixDescriptor b_;
  int cluster_size_;
  Position at_;
};

/// A consumer warp's warpgroup has these rows of the first slot of `a`.
template <typename Config>
__device__ ptx::MatrixDescriptor first_rows_of_a(const SharedMemory<Config>& shared, int warp) {
  return ptx::MatrixDescriptor(
      &shared.a[0][warp / kWarpgroupWarps * ptx::kWgmmaRows * kGemmStepLength]);
}

}  // namespace octavo::cuda::gemm
