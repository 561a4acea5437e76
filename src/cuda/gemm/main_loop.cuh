// A consumer warpgroup sums its 64 rows of a tile over K.
#pragma once

#include <type_traits>

#include "cuda/gemm/dense_sum.cuh"
#include "cuda/gemm/sparse_sum.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class MainLoop {
 public:
  __device__ MainLoop(SharedMemory<Config>& shared, int consumer_warp, int cluster_size)
      : shared_(shared), sum_(shared, consumer_warp, cluster_size) {
    if constexpr (Config::kHasStepScales) shared.scale_ring.release_all();
  }

  __device__ void run(int steps, Config::Totals& totals) {
#pragma unroll
    for (float& total : totals) total = 0;
    if constexpr (Config::kHasStepScales) {
      constexpr int kSteps = kScaleSteps / Config::kScalesPerStep;
      for (int left = steps; left > 0; left -= kSteps, scales_at_.advance()) {
        shared_.scale_ring.wait_until_full(scales_at_);
        sum_.add(min(left, kSteps), scales(), totals);
        shared_.scale_ring.release(scales_at_);
      }
    } else {
      sum_.add(steps, scales(), totals);
    }
  }

 private:
  using ScalePosition = SharedMemory<Config>::ScaleRing::Position;

  __device__ ScaleReader<Config> scales() const {
    return ScaleReader<Config>(shared_.step_scales[scales_at_.slot][0]);
  }

  SharedMemory<Config>& shared_;
  std::conditional_t<Config::kIsSparse, SparseSum<Config>, DenseSum<Config>> sum_;
  ScalePosition scales_at_;
};

}  // namespace octavo::cuda::gemm
