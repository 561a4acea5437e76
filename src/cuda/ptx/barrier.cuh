// An mbarrier in shared memory. A phase completes when all its arrivals and expected bytes are in.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "cuda/ptx/address.cuh"

namespace octavo::cuda::ptx {

class Mbarrier {
 public:
  __device__ std::uint64_t* handle() { return &state_; }

  __device__ void init(std::uint32_t arrivals) { ::cuda::ptx::mbarrier_init(&state_, arrivals); }

  __device__ void arrive() { ::cuda::ptx::mbarrier_arrive(&state_); }

  __device__ void arrive_expect_tx(std::uint32_t bytes) {
    ::cuda::ptx::mbarrier_arrive_expect_tx(::cuda::ptx::sem_release, ::cuda::ptx::scope_cta,
                                           ::cuda::ptx::space_shared, &state_, bytes);
  }

  /// Adds expected bytes to the phase without arriving. At least one arrival must still be pending.
  __device__ void expect_tx(std::uint32_t bytes) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  /// Arrives once this thread's earlier `cp_async` copies have completed.
  __device__ void arrive_after_cp_async() { ::cuda::ptx::cp_async_mbarrier_arrive_noinc(&state_); }

  /// Arrives at this barrier in block `rank`, to say "done reading". CCCL's form releases at
  /// cluster scope, which costs a full memory fence that such a signal doesn't need.
  __device__ void arrive_remote(std::uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank))
                 : "memory");
  }

  /// Writes `message` to `slot` in block `rank`, 16 bytes at a time, and counts as one arrival at
  /// that block's barrier.
  template <typename Message>
    requires(alignof(Message) == sizeof(int4))
  __device__ void st_async(std::uint32_t rank, Message& slot, const Message& message) {
    int4 pieces[sizeof(Message) / sizeof(int4)];
    memcpy(pieces, &message, sizeof(message));
    const std::uint32_t barrier = peer_address(this, rank);
    asm volatile("mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%0], %1;" ::"r"(barrier),
                 "n"(sizeof(Message))
                 : "memory");
    std::uint32_t to = peer_address(&slot, rank);
#pragma unroll
    for (const int4& piece : pieces) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], "
          "{%1, %2, %3, %4}, [%5];" ::"r"(to),
          "r"(piece.x), "r"(piece.y), "r"(piece.z), "r"(piece.w), "r"(barrier)
          : "memory");
      to += sizeof(piece);
    }
  }

  /// Writes a word to `slot` in block `rank`, whose barrier expects its 4 bytes.
  __device__ void st_async(std::uint32_t rank, std::uint32_t* slot, std::uint32_t word) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            peer_address(slot, rank)),
        "r"(word), "r"(peer_address(this, rank))
        : "memory");
  }

  /// Whether `wait` would return at once. If so, it can be skipped.
  __device__ bool test_wait(std::uint32_t parity) {
    return ::cuda::ptx::mbarrier_test_wait_parity(&state_, parity);
  }

  /// Returns when the phase of this parity has completed. Parity 1 starts as completed.
  __device__ void wait(std::uint32_t parity) {
#ifdef OCTAVO_CHECKED
    // After some seconds a store to address 0 ends the kernel. `trap` would make ptxas spill the
    // GEMM's sums, and printf would serialise its wgmma.
    constexpr long long kTimeoutClocks = 1LL << 33;
    if (::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) return;
    const long long start = clock64();
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
      if (clock64() - start > kTimeoutClocks) asm volatile("st.global.u32 [%0], 0;" ::"l"(0ULL));
    }
#else
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
#endif
  }

 private:
  std::uint64_t state_;
};

/// Arrives at one of the block's 15 named barriers. It completes when `threads` threads, in whole
/// warps, have arrived or waited.
__device__ inline void named_barrier_arrive(std::uint32_t number, std::uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ inline void named_barrier_sync(std::uint32_t number, std::uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/// Makes new mbarriers visible to TMA and the cluster. A barrier over all threads must follow.
__device__ inline void fence_mbarrier_init() {
  ::cuda::ptx::fence_mbarrier_init(::cuda::ptx::sem_release, ::cuda::ptx::scope_cluster);
}

}  // namespace octavo::cuda::ptx
