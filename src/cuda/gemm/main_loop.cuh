// A consumer warpgroup sums its 64 rows of a tile over K.
#pragma once

#include <type_traits>

#include "cuda/gemm/dense_mma.cuh"
#include "cuda/gemm/sparse_mma.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class MainLoop {
 public:
  __device__ MainLoop(SharedMemory<Config>& shared, int consumer_warp, int cluster_size)
      : shared_(shared), mma_(shared, consumer_warp, cluster_size) {
    if constexpr (Config::kHasStepScales) shared.scale_pipeline.release_all();
  }

  __device__ void run(int steps, Config::Totals& totals) {
#pragma unroll
    for (float& total : totals) total = 0;
    if constexpr (Config::kHasStepScales) {
      constexpr int kSteps = kScaleSteps / Config::kScalesPerStep;
      for (int left = steps; left > 0; left -= kSteps, scales_at_.advance()) {
        shared_.scale_pipeline.wait_until_full(scales_at_);
        mma_.add(min(left, kSteps), scales(), totals);
        shared_.scale_pipeline.release(scales_at_);
      }
    } else {
      mma_.add(steps, scales(), totals);
    }
  }

 private:
  using ScaleState = SharedMemory<Config>::ScalePipeline::State;

  __device__ ScaleReader<Config> scales() const {
    return ScaleReader<Config>(shared_.step_scales[scales_at_.slot][0]);
  }

  SharedMemory<Config>& shared_;
  std::conditional_t<Config::kIsSparse, SparseMma<Config>, DenseMma<Config>> mma_;
  ScaleState scales_at_;
};

}  // namespace octavo::cuda::gemm
