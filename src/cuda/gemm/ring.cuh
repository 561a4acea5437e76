// Slots in shared memory that one side fills and the other drains, in turn.
#pragma once

#include <cstdint>

#include "cuda/ptx/barrier.cuh"

namespace octavo::cuda::gemm {

/// Each warp keeps its own, from tile to tile.
template <int Slots>
struct RingPosition {
  std::uint32_t slot = 0;
  std::uint32_t lap_parity = 0;

  __device__ void advance() {
    if (++slot == Slots) {
      slot = 0;
      lap_parity ^= 1;
    }
  }

  /// In slots, after `advance`.
  __device__ int last_move() const { return slot == 0 ? 1 - Slots : 1; }
};

/// For slots that one thread of each reading warp answers for.
template <int Slots>
struct Ring {
  using Position = RingPosition<Slots>;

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
  __device__ bool is_full(Position at) { return full[at.slot].has_ended(at.lap_parity); }

  /// To the block of the cluster that fills the slot.
  __device__ void release_to(Position at, int rank) { empty[at.slot].arrive_in(rank); }
};

/// For slots that hundreds of threads use. They release them at numbered barriers, which take a
/// warp at a time and leave shared memory to the tensor cores. `Threads` counts the filling warp.
template <int Slots, int FirstNumber, int Threads>
struct WideRelease {
  using Position = RingPosition<Slots>;
  static constexpr int kNextNumber = FirstNumber + Slots;

  /// Waits for a release, even on the first lap.
  __device__ static void wait_until_released(Position at) {
    ptx::wait_at(FirstNumber + at.slot, Threads);
  }
  __device__ static void release(Position at) { ptx::arrive_at(FirstNumber + at.slot, Threads); }
  __device__ static void release_all() {
    for (Position at; at.lap_parity == 0; at.advance()) release(at);
  }
};

/// The same, with a barrier of their own to say that they are full.
template <int Slots, int FirstNumber, int Threads>
struct WideRing : WideRelease<Slots, FirstNumber, Threads> {
  ptx::Barrier full[Slots];

  __device__ void init(int arrivals_to_fill) {
    for (ptx::Barrier& barrier : full) barrier.init(arrivals_to_fill);
  }

  __device__ void wait_until_full(RingPosition<Slots> at) { full[at.slot].wait(at.lap_parity); }
};

}  // namespace octavo::cuda::gemm
