// The two warps that bring the main loop's inputs into shared memory.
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
    for (int step = 0; step < tile.steps; ++step, at.advance()) {
      shared.stage_ring.wait_until_empty(at);
      if (!ptx::elect_one()) continue;
      const int k = (tile.first_step + step) * kGemmStepLength;
      ptx::Barrier& full = shared.stage_ring.full[at.slot];
      full.arrive_expecting(parameters.a_box_rows * kGemmStepLength + Config::kBBytes);
      ptx::load_box(shared.a[at.slot], parameters.a_map, {k, tile.a_row, tile.a_batch}, full);
      if (shares_b) {
        ptx::multicast_box(&shared.b[at.slot][first_b_row * kGemmStepLength], parameters.b_map,
                           {k, tile.column + first_b_row, tile.b_batch}, full, kBothBlocks);
      } else {
        ptx::load_box(shared.b[at.slot], parameters.b_map, {k, tile.column, tile.b_batch}, full);
      }
    }
  });
}

static __device__ const float kUnitScale = 1.0F;

/// The scale of a row of an operand at a step. A row past the edge takes the last one's: its
/// results are never stored.
__device__ inline const float* scale_of(const ScaleMap& scales, const View& operand, int batch,
                                        int row, int step = 0) {
  if (!scales) return &kUnitScale;
  return scales.at(batch, min(row, static_cast<int>(operand.shape.rows) - 1),
                   step * kGemmStepLength);
}

/// Scales travel by per-thread copies and not by TMA, so they may have any strides and alignment.
template <typename Config>
__device__ void load_step_scales(const Parameters& parameters, SharedMemory<Config>& shared) {
  constexpr int kRowsPerLane = kGemmTileRows / kWarpThreads;
  constexpr int kLanesPerWarp = kWarpThreads / kConsumerWarps;
  const GemmJob& job = parameters.job;
  const int lane = ptx::lane();
  typename decltype(shared.scale_ring)::Position at;

  for_each_tile(shared, [&](const Tile& tile) {
    const float* row_scales[kRowsPerLane];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      row_scales[i] = scale_of(job.a_step_scale, job.a, tile.a_batch,
                               tile.a_row + i * kWarpThreads + lane, tile.first_step);
    }
    const float* column_scale =
        scale_of(job.b_step_scale, job.b, tile.b_batch,
                 tile.column + lane % kLanesPerWarp * Config::kScaleColumns, tile.first_step);

#pragma unroll 1
    for (int left = tile.steps; left > 0; left -= kScaleSteps, at.advance()) {
      shared.scale_ring.wait_until_released(at);
#pragma unroll 1
      for (int step = 0; step < min(left, int{kScaleSteps}); ++step) {
        auto& scales = shared.step_scales[at.slot][step];
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
          WarpScales& of_warp = scales[(i * kWarpThreads + lane) / kWarpRows];
          ptx::copy_async(&of_warp.rows[paired_row(lane % kWarpRows)], row_scales[i]);
          row_scales[i] += job.a_step_scale.strides.column;
        }
        ptx::copy_async(&scales[lane / kLanesPerWarp].columns[lane % kLanesPerWarp], column_scale);
        column_scale += job.b_step_scale.strides.column;
      }
      shared.scale_ring.full[at.slot].arrive_after_copies();
    }
  });
}

}  // namespace octavo::cuda::gemm
