// The three warps that bring a tile's inputs into shared memory.
#pragma once

#include "cuda/gemm/tile_queue.cuh"
#include "cuda/ptx/copy.cuh"

namespace octavo::cuda::gemm {

/// The blocks of a cluster need the same b, so each fetches its share for both.
template <typename Config>
__device__ void load_operands(const Parameters& parameters, SharedMemory<Config>& shared) {
  constexpr std::uint16_t kBothBlocks = 0b11;
  const bool shares_b = parameters.job.plan.cluster_size > 1;
  const int first_b_row = static_cast<int>(ptx::rank_in_cluster()) * (Config::kTileColumns / 2);
  typename decltype(shared.stage_ring)::Position at;

  for_each_tile(shared, [&](const Tile& tile) {
    const auto [batch, row, column] = tile.origin;
    const int b_batch = parameters.job.b.shape.batches > 1 ? batch : 0;
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      shared.stage_ring.wait_until_empty(at);
      if (!ptx::elect_one()) continue;
      const int k = step * kGemmStepLength;
      ptx::Barrier& full = shared.stage_ring.full[at.slot];
      full.arrive_expecting(Config::kABytes + Config::kBBytes);
      ptx::load_box(shared.a[at.slot], parameters.a_map, {k, row, batch}, full);
      if (shares_b) {
        ptx::multicast_box(&shared.b[at.slot][first_b_row * kGemmStepLength], parameters.b_map,
                           {k, column + first_b_row, b_batch}, full, kBothBlocks);
      } else {
        ptx::load_box(shared.b[at.slot], parameters.b_map, {k, column, b_batch}, full);
      }
    }
  });
}

static __device__ const float kUnitScale = 1.0F;

/// The first scale of a row of an operand. A row past the edge takes the last one's: its results
/// are never stored.
__device__ inline const float* first_scale(const ScaleMap& scales, const View& operand, int batch,
                                           int row) {
  if (!scales) return &kUnitScale;
  return scales.at(batch, min(row, static_cast<int>(operand.shape.rows) - 1), 0);
}

/// Scales travel by per-thread copies and not by TMA, so they may have any strides and alignment.
template <typename Config>
__device__ void load_step_scales(const Parameters& parameters, SharedMemory<Config>& shared) {
  constexpr int kRowsPerLane = kGemmTileRows / kWarpThreads;
  const GemmJob& job = parameters.job;
  const int lane = ptx::lane();
  typename decltype(shared.scale_ring)::Position at;

  for_each_tile(shared, [&](const Tile& tile) {
    const auto [batch, row, column] = tile.origin;
    const float* row_scales[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      row_scales[i] = first_scale(job.a_step_scale, job.a, batch, row + i * kWarpThreads + lane);
    }
    const float* piece_scale = first_scale(job.b_step_scale, job.b, batch,
                                           column + lane % Config::kPieces * Config::kPieceColumns);

#pragma unroll 1
    for (int left = tile.steps; left > 0; left -= kScaleSteps, at.advance()) {
      shared.scale_ring.wait_until_empty(at);
#pragma unroll 1
      for (int step = 0; step < min(left, int{kScaleSteps}); ++step) {
        auto& scales = shared.step_scales[at.slot][step];
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
          ptx::copy_async(&scales.rows[i * kWarpThreads + lane], row_scales[i]);
          row_scales[i] += job.a_step_scale.strides.column;
        }
        if (lane < Config::kPieces) ptx::copy_async(&scales.pieces[lane], piece_scale);
        piece_scale += job.b_step_scale.strides.column;
      }
      shared.scale_ring.full[at.slot].arrive_after_copies();
    }
  });
}

/// Fetches what the epilogue needs while the main loop runs, so that it never waits for memory.
template <typename Config>
__device__ void load_epilogue_terms(const Parameters& parameters, SharedMemory<Config>& shared) {
  const GemmJob& job = parameters.job;
  typename decltype(shared.terms_ring)::Position at;

  for_each_tile(shared, [&](const Tile& tile) {
    const auto [batch, row, column] = tile.origin;
    shared.terms_ring.wait_until_empty(at);
#pragma unroll 1
    for (int i = ptx::lane(); i < kGemmTileRows; i += kWarpThreads) {
      ptx::copy_async(&shared.row_scales[i], first_scale(job.row_scale, job.a, batch, row + i));
    }
#pragma unroll 1
    for (int i = ptx::lane(); i < Config::kTileColumns; i += kWarpThreads) {
      ptx::copy_async(&shared.column_terms[i].scale,
                      first_scale(job.column_scale, job.b, batch, column + i));
    }
    visit_float(job.bias.dtype, [&]<typename Bias>(Bias) {
      constexpr int kColumnsPerLane = Config::kTileColumns / kWarpThreads;
      const int columns = static_cast<int>(job.bias.shape.columns);
      Bias biases[kColumnsPerLane] = {};
#pragma unroll
      for (int i = 0; i < kColumnsPerLane; ++i) {
        const int own = column + i * kWarpThreads + ptx::lane();
        if (own < columns) biases[i] = *job.bias.at<const Bias>(0, 0, own);
      }
#pragma unroll
      for (int i = 0; i < kColumnsPerLane; ++i) {
        shared.column_terms[i * kWarpThreads + ptx::lane()].bias = to_float(biases[i]);
      }
    });
    // Two arrivals a lane: for the stores, and for the copies.
    shared.terms_ring.full[at.slot].arrive();
    shared.terms_ring.full[at.slot].arrive_after_copies();
    at.advance();
  });
}

}  // namespace octavo::cuda::gemm
