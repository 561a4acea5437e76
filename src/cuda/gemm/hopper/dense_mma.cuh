// The `wgmma` loop of a dense GEMM. A stage holds one step of both operands.
#pragma once

#include "cuda/gemm/hopper/scale_reader.cuh"
#include "cuda/gemm/hopper/stage_reader.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class DenseMma {
 public:
  using Totals = Config::Totals;

  __device__ DenseMma(SharedMemory<Config>& shared, int consumer_warp, int cluster_size)
      : stages_(shared, cluster_size), a_(first_rows_of_a(shared, consumer_warp)) {}

  /// Comes before a tile's first `add`. With step scales, it issues the first piece.
  __device__ void start() {
    if constexpr (Config::kRunsAhead) start_step(false);
  }

  /// Adds some of a tile's steps.
  __device__ void add(int steps, bool has_more_steps, ScaleReader<Config> scales, Totals& totals) {
    if constexpr (Config::kAccumulation == Accumulation::fast) {
      add_in_tensor_cores(steps, totals);
    } else {
      add_with_promotion(steps, has_more_steps, scales, totals);
    }
  }

  /// Shows ptxas that no piece is in flight, so that it frees the piece's registers.
  __device__ void finish() {
    if constexpr (Config::kRunsAhead) ptx::wgmma_wait<0>();
  }

  /// Releases stages unread.
  __device__ void skip(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      stages_.wait();
      // A lane that lagged behind the release could miss the phase.
      __syncwarp();
      stages_.release(next_stage());
    }
  }

  /// Adds the stages of a low-rank term, of those sums for which `make_mask()(total)` holds.
  template <typename MakeMask>
  __device__ void add_low_rank(int steps, const MakeMask& make_mask, Totals& totals) {
    constexpr int kSums = Config::kPieceColumns / 2;
    typename Config::PieceSums sums;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      stages_.wait();
#pragma unroll
      for (int piece = 0; piece < Config::kPieces; ++piece) {
        start_product<BFloat16, BFloat16>(sums, piece * Config::kPieceColumns, false);
        ptx::wgmma_wait<0>();
        ptx::fence_operand(sums);
        if (piece == Config::kPieces - 1) stages_.release(next_stage());
        const auto keeps = make_mask();
#pragma unroll
        for (int i = 0; i < kSums; ++i) {
          if (keeps(piece * kSums + i)) totals[piece * kSums + i] += sums[i];
        }
      }
    }
  }

 private:
  using State = StageReader<Config>::State;

  /// Issues the current stage's `wgmma`s for the columns from `first_column` on.
  template <typename A = Config::A, typename B = Config::B, int Count>
  __device__ void start_product(float (&sums)[Count], int first_column, bool accumulate) const {
    const ptx::MatrixDescriptor b = stages_.b().moved(kGemmStepLength, first_column);
    ptx::fence_operand(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kGemmStepLength; k += ptx::kWgmmaDepth) {
      ptx::wgmma<A, B>(sums, a_.moved(k), b.moved(k), accumulate || k > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ State next_stage() {
    const State left = stages_.advance();
    a_ = a_.moved(Config::kABytes, stages_.last_move());
    return left;
  }

  /// Fast accumulation. One step stays in flight while the next is issued.
  __device__ void add_in_tensor_cores(int steps, Totals& totals) {
    State in_flight;
    for (int step = 0; step < steps; ++step) {
      stages_.wait();
      start_product(totals, 0, true);
      ptx::wgmma_wait<1>();
      if (step > 0) stages_.release(in_flight);
      in_flight = next_stage();
    }
    ptx::wgmma_wait<0>();
    ptx::fence_operand(totals);
    if (steps > 0) stages_.release(in_flight);
  }

  /// Promoted accumulation. A warpgroup waits for each piece before it adds it to the totals.
  /// Meanwhile the other warpgroup has the tensor cores, so the two alternate without a barrier.
  __device__ void add_with_promotion(int steps, bool has_more_steps, ScaleReader<Config>& reader,
                                     Totals& totals) {
    static_assert(Config::kPieces <= 2);
    bool has_landed = false;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if constexpr (!Config::kRunsAhead) start_step(has_landed);
      const auto scales = reader.read();
      if constexpr (Config::kPieces == 2) {
        wait_for_sums();
        scales.promote(sums_, 0, totals);
        start_product(sums_, Config::kPieceColumns, false);
      }
      const State used = next_stage();
      // Test the next stage's barrier now, behind the last wgmma, which hides the latency.
      __syncwarp();
      has_landed = stages_.has_landed();
      wait_for_sums();
      stages_.release(used);
      scales.promote(sums_, Config::kPieces - 1, totals);
      if (Config::kRunsAhead && (step + 1 < steps || has_more_steps)) start_step(has_landed);
    }
  }

  __device__ void start_step(bool has_landed) {
    if (!has_landed) stages_.wait();
    start_product(sums_, 0, false);
  }

  __device__ void wait_for_sums() {
    ptx::wgmma_wait<0>();
    ptx::fence_operand(sums_);
  }

  StageReader<Config> stages_;
  ptx::MatrixDescriptor a_;
  Config::PieceSums sums_;  ///< of the piece in flight, with promotion
};

}  // namespace octavo::cuda::gemm
