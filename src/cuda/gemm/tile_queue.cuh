// One warp of a cluster draws tiles, and every other warp of the cluster follows it.
#pragma once

#include "cuda/gemm/config.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/runtime/launch.cuh"

namespace octavo::cuda::gemm {

/// Even the first tile is drawn, so a block that starts late, behind another kernel, holds up none.
template <typename Config>
__device__ void hand_out_tiles(const Parameters& parameters, SharedMemory<Config>& shared) {
  if (ptx::rank_in_cluster() != 0 || !ptx::elect_one()) return;
  std::uint32_t* const counter = parameters.job.tile_counter;
  std::uint32_t own_ticket = ptx::cluster_index();
  // Without a counter there are no groups either, and so nothing to read.
  if (counter != nullptr) wait_for_earlier_kernels();

  for (typename decltype(shared.tile_ring)::Position at;; at.advance()) {
    shared.tile_ring.wait_until_empty(at);
    const std::uint32_t ticket = counter != nullptr ? atomicAdd(counter, 1) : own_ticket;
    own_ticket = parameters.order.tickets();
    const Tile tile = parameters.order.tile(ticket);

    ptx::Barrier& full = shared.tile_ring.full[at.slot];
    if (parameters.job.plan.cluster_size > 1) {
      full.send_to(1, shared.tiles[at.slot], TileOrder::below(tile));
    }
    shared.tiles[at.slot] = tile;
    full.arrive();
    if (!tile.exists()) return;
  }
}

/// Has a whole warp do `work(tile)` for each of the block's tiles. A slot is freed only afterwards,
/// so the block never holds more than one tile that it hasn't begun.
template <typename Config, typename Work>
__device__ void for_each_tile(SharedMemory<Config>& shared, const Work& work) {
  for (typename decltype(shared.tile_ring)::Position at;; at.advance()) {
    shared.tile_ring.wait_until_full(at);
    const bool is_reader = ptx::lane() == 0;
    const Tile tile = ptx::uniform(is_reader ? shared.tiles[at.slot] : Tile{});
    if (!tile.exists()) return;
    work(tile);
    if (is_reader) shared.tile_ring.release_to(at, 0);
  }
}

}  // namespace octavo::cuda::gemm
