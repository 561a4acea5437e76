// A consumer warpgroup sums its 64 rows of a tile over K.
#pragma once

#include "cuda/gemm/config.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class MainLoop {
 public:
  /// In the layout of `wgmma`.
  using Totals = float[Config::kTileColumns / 2];

  __device__ MainLoop(SharedMemory<Config>& shared, int consumer_warp, int cluster_size)
      : shared_(shared),
        a_(&shared.a[0][consumer_warp / kWarpgroupWarps * ptx::kWgmmaRows * kGemmStepLength]),
        b_(shared.b[0]),
        warp_row_(consumer_warp * kWarpRows),
        cluster_size_(cluster_size) {}

  __device__ void run(int steps, Totals& totals) {
#pragma unroll
    for (float& total : totals) total = 0;
    if constexpr (Config::kAccumulation == Accumulation::fast) {
      sum_in_tensor_cores(steps, totals);
    } else if constexpr (Config::kAccumulation == Accumulation::promoted) {
      sum_with_promotion(steps, totals);
    } else {
      for (int left = steps; left > 0; left -= kScaleSteps, scales_at_.advance()) {
        shared_.scale_ring.wait_until_full(scales_at_);
        sum_with_promotion(min(left, int{kScaleSteps}), totals);
        shared_.scale_ring.release(scales_at_);
      }
    }
  }

 private:
  using Position = typename Ring<Config::kStages>::Position;
  static constexpr int kPieceSums = Config::kPieceColumns / 2;

  /// Starts the current stage's product with the columns from `first_column` on.
  template <int Count>
  __device__ void start_product(float (&sums)[Count], int first_column, bool accumulate) const {
    const ptx::MatrixDescriptor a = a_.moved(Config::kABytes, at_.slot);
    const ptx::MatrixDescriptor b =
        b_.moved(Config::kBBytes, at_.slot).moved(kGemmStepLength, first_column);
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kGemmStepLength; k += ptx::kWgmmaDepth) {
      ptx::wgmma<typename Config::A, typename Config::B>(sums, a.moved(k), b.moved(k),
                                                         accumulate || k > 0);
    }
    ptx::wgmma_commit();
  }

  /// Only the tensor cores read a stage, so one lane speaks for the warp, to each block that fills
  /// it.
  __device__ void release(Position stage) const {
    if (ptx::lane() < cluster_size_) shared_.stage_ring.release_to(stage, ptx::lane());
  }

  /// One step stays in flight while the next is issued.
  __device__ void sum_in_tensor_cores(int steps, Totals& totals) {
    Position in_flight;
    for (int step = 0; step < steps; ++step) {
      shared_.stage_ring.wait_until_full(at_);
      start_product(totals, 0, true);
      ptx::wgmma_wait<1>();
      if (step > 0) release(in_flight);
      in_flight = at_;
      at_.advance();
    }
    ptx::wgmma_wait<0>();
    ptx::pin(totals);
    if (steps > 0) release(in_flight);
  }

  /// A warpgroup waits for each piece before it adds it to the totals. Meanwhile the other
  /// warpgroup has the tensor cores, so the two fall into turns by themselves.
  __device__ void sum_with_promotion(int steps, Totals& totals) {
    float sums[kPieceSums];
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at_.advance()) {
      shared_.stage_ring.wait_until_full(at_);
#pragma unroll
      for (int piece = 0; piece < Config::kPieces; ++piece) {
        start_product(sums, piece * Config::kPieceColumns, false);
        const float2 scales = step_scales(step, piece);
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
        if (piece == Config::kPieces - 1) release(at_);
#pragma unroll
        for (int i = 0; i < kPieceSums; ++i) {
          float& total = totals[piece * kPieceSums + i];
          total = fmaf(sums[i], i / 2 % 2 == 0 ? scales.x : scales.y, total);
        }
      }
    }
  }

  /// For the thread's two rows.
  __device__ float2 step_scales(int step, int piece) const {
    if constexpr (Config::kHasStepScales) {
      // Keeps these loads behind the last wgmma. Among them, their latency would idle the cores.
      __syncwarp();
      const auto& scales = shared_.step_scales[scales_at_.slot][step];
      const int row = warp_row_ + ptx::lane() / 4;
      return {scales.rows[row] * scales.pieces[piece], scales.rows[row + 8] * scales.pieces[piece]};
    } else {
      return {1.0F, 1.0F};
    }
  }

  SharedMemory<Config>& shared_;
  ptx::MatrixDescriptor a_;
  ptx::MatrixDescriptor b_;
  int warp_row_;
  int cluster_size_;
  Position at_;
  typename Ring<SharedMemory<Config>::kScaleSlots>::Position scales_at_;
};

}  // namespace octavo::cuda::gemm
