// A consumer warpgroup sums its 64 rows of a tile over K.
#pragma once

#include "cuda/gemm/scale_reader.cuh"
#include "cuda/gemm/sparse_operand.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class MainLoop {
 public:
  using Totals = Config::Totals;

  __device__ MainLoop(SharedMemory<Config>& shared, int consumer_warp, int cluster_size)
      : shared_(shared),
        a_(&shared.a[0][consumer_warp / kWarpgroupWarps * ptx::kWgmmaRows * kGemmStepLength]),
        b_(shared.b[0]),
        sparse_a_(shared, consumer_warp),
        cluster_size_(cluster_size) {
    if constexpr (Config::kHasStepScales) {
      for (ScalePosition at; at.lap_parity == 0; at.advance()) shared.scale_ring.release(at);
    }
  }

  __device__ void run(int steps, Totals& totals) {
#pragma unroll
    for (float& total : totals) total = 0;
    if constexpr (Config::kHasStepScales) {
      constexpr int kSteps = kScaleSteps / Config::kScalesPerStep;
      for (int left = steps; left > 0; left -= kSteps, scales_at_.advance()) {
        shared_.scale_ring.wait_until_full(scales_at_);
        sum(min(left, kSteps), totals);
        shared_.scale_ring.release(scales_at_);
      }
    } else {
      sum(steps, totals);
    }
  }

 private:
  using Position = RingPosition<Config::kStages>;
  using ScalePosition = SharedMemory<Config>::ScaleRing::Position;
  static constexpr int kPieceSums = Config::kPieceColumns / 2;
  static constexpr int kSparseParts = Config::kHasStepScales ? 2 : Config::kPieces;

  __device__ void sum(int steps, Totals& totals) {
    if constexpr (Config::kIsSparse) {
      sum_sparse(steps, totals);
    } else if constexpr (Config::kAccumulation == Accumulation::fast) {
      sum_in_tensor_cores(steps, totals);
    } else {
      sum_with_promotion(steps, totals);
    }
  }

  /// Starts the current stage's product with the columns from `first_column` on.
  template <int Count>
  __device__ void start_product(float (&sums)[Count], int first_column, bool accumulate) const {
    const ptx::MatrixDescriptor b = b_.moved(kGemmStepLength, first_column);
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int k = 0; k < kGemmStepLength; k += ptx::kWgmmaDepth) {
      ptx::wgmma<typename Config::A, typename Config::B>(sums, a_.moved(k), b.moved(k),
                                                         accumulate || k > 0);
    }
    ptx::wgmma_commit();
  }

  /// Returns the stage that it leaves. The descriptors move on here, while the tensor cores work:
  /// worked out from the slot, they would delay each step's first `wgmma`.
  __device__ Position next_stage() {
    const Position left = at_;
    at_.advance();
    const int stages = at_.slot == 0 ? 1 - Config::kStages : 1;
    a_ = a_.moved(Config::kABytes, stages);
    b_ = b_.moved(Config::kBBytes, stages);
    return left;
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
      in_flight = next_stage();
    }
    ptx::wgmma_wait<0>();
    ptx::pin(totals);
    if (steps > 0) release(in_flight);
  }

  /// A warpgroup waits for each piece before it adds it to the totals. Meanwhile the other
  /// warpgroup has the tensor cores, so the two fall into turns by themselves.
  __device__ void sum_with_promotion(int steps, Totals& totals) {
    float sums[kPieceSums];
    ScaleReader<Config> reader(shared_.step_scales[scales_at_.slot][0]);
    auto next = reader.read();
    bool has_landed = false;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto scales = next;
      Position used;
      if (!has_landed) shared_.stage_ring.wait_until_full(at_);
#pragma unroll
      for (int piece = 0; piece < Config::kPieces; ++piece) {
        const bool is_last = piece == Config::kPieces - 1;
        start_product(sums, piece * Config::kPieceColumns, false);
        if (is_last) {
          used = next_stage();
          // A step ahead, and kept behind the last wgmma, so that nothing waits for the answers.
          __syncwarp();
          if (step + 1 < steps) next = reader.read();
          has_landed = shared_.stage_ring.is_full(at_);
        }
        ptx::wgmma_wait<0>();
        ptx::pin(sums);
        if (is_last) release(used);
        promote(sums, scales, piece, totals);
      }
    }
  }

  /// Even without promotion a warpgroup waits for its products, which read their metadata from
  /// registers. The other one keeps the tensor cores busy.
  __device__ void sum_sparse(int steps, Totals& totals) {
    ScaleReader<Config> reader(shared_.step_scales[scales_at_.slot][0]);
    bool has_landed = false;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      sum_sparse_part<0>(totals, reader, has_landed);
      if constexpr (kSparseParts == 2) sum_sparse_part<1>(totals, reader, has_landed);
    }
  }

  /// A part is a stage, or with step scales the half of one that has the same scales.
  template <int Part>
  __device__ void sum_sparse_part(Totals& totals, ScaleReader<Config>& reader, bool& has_landed) {
    constexpr bool kHalvesK = Config::kStagesSplitK || Config::kHasStepScales;
    constexpr int kProducts = SparseOperand<Config>::kProducts / (kHalvesK ? 2 : 1);
    constexpr int kFirst = kHalvesK ? Part * kProducts : 0;
    constexpr bool kStartsStage = Part == 0 || !Config::kHasStepScales;
    constexpr bool kEndsStage = Part == 1 || !Config::kHasStepScales;
    constexpr bool kPromotes = Config::kAccumulation != Accumulation::fast;

    if (kStartsStage && !has_landed) shared_.stage_ring.wait_until_full(at_);
    if constexpr (Part == 0) sparse_a_.read_metadata();
    float sums[kPieceSums];
    const ptx::MatrixDescriptor b = b_.moved(kSparseBoxBytes, kStartsStage ? 0 : 1);
    if constexpr (kPromotes) {
      sparse_a_.template start<kFirst, kFirst + kProducts>(sums, b, false);
    } else {
      sparse_a_.template start<kFirst, kFirst + kProducts>(totals, b, true);
    }
    Position used;
    if constexpr (Part == kSparseParts - 1) sparse_a_.next_step();
    if constexpr (kEndsStage) {
      used = next_stage();
      __syncwarp();
      has_landed = shared_.stage_ring.is_full(at_);
    }
    const auto scales = reader.read();
    ptx::wgmma_wait<0>();
    if constexpr (kPromotes) {
      ptx::pin(sums);
    } else {
      ptx::pin(totals);
    }
    if constexpr (kEndsStage) release(used);
    if constexpr (kPromotes) promote(sums, scales, kHalvesK ? 0 : Part, totals);
  }

  __device__ static void promote(const float (&sums)[kPieceSums],
                                 const typename ScaleReader<Config>::Scales& scales, int piece,
                                 Totals& totals) {
#pragma unroll
    for (int i = 0; i < kPieceSums; ++i) {
      const int total = piece * kPieceSums + i;
      totals[total] = fmaf(sums[i], scales.of(total), totals[total]);
    }
  }

  SharedMemory<Config>& shared_;
  ptx::MatrixDescriptor a_;
  ptx::MatrixDescriptor b_;
  SparseOperand<Config> sparse_a_;  ///< in place of `a_`
  int cluster_size_;
  Position at_;
  ScalePosition scales_at_;
};

}  // namespace octavo::cuda::gemm
