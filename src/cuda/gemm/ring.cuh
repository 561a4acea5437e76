// Slots in shared memory that one side fills and the other drains, in turn.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"

namespace octavo::cuda::gemm {

template <int Slots>
struct Ring {
  /// Each warp keeps its own, from tile to tile.
  struct Position {
    std::uint32_t slot = 0;
    std::uint32_t lap_parity = 0;

    __device__ void advance() {
      if (++slot == Slots) {
        slot = 0;
        lap_parity ^= 1;
      }
    }
  };

  ptx::Barrier full[Slots];
  ptx::Barrier empty[Slots];

  __device__ void init(int arrivals_to_fill, int arrivals_to_empty) {
    for (int slot = 0; slot < Slots; ++slot) {
      full[slot].init(arrivals_to_fill);
      empty[slot].init(arrivals_to_empty);
    }
  }

  /// Passes at once on the first lap.
  __device__ void wait_until_empty(Position at) { empty[at.slot].wait(at.lap_parity ^ 1); }
  __device__ void wait_until_full(Position at) { full[at.slot].wait(at.lap_parity); }

  /// A thread releases only its own reads, so each thread that has read a slot arrives itself.
  __device__ void release(Position at) { empty[at.slot].arrive(); }
  /// The same, to the block of the cluster that fills the slot.
  __device__ void release_to(Position at, int rank) { empty[at.slot].arrive_in(rank); }
};

}  // namespace octavo::cuda::gemm
