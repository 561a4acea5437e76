// A barrier in shared memory. A phase ends when its arrivals and its expected bytes are all in.
#pragma once

#include <cstdint>
#include <cuda/ptx>

#include "cuda/ptx/address.cuh"

namespace octavo::cuda::ptx {

class Barrier {
 public:
  __device__ std::uint64_t* handle() { return &state_; }

  __device__ void init(std::uint32_t arrivals) { ::cuda::ptx::mbarrier_init(&state_, arrivals); }

  __device__ void arrive() { ::cuda::ptx::mbarrier_arrive(&state_); }

  __device__ void arrive_expecting(std::uint32_t bytes) {
    ::cuda::ptx::mbarrier_arrive_expect_tx(::cuda::ptx::sem_release, ::cuda::ptx::scope_cta,
                                           ::cuda::ptx::space_shared, &state_, bytes);
  }

  /// Adds bytes to the phase without arriving. An arrival must still be to come.
  __device__ void expect(std::uint32_t bytes) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  /// Arrives once this thread's earlier `copy_async` calls have landed.
  __device__ void arrive_after_copies() { ::cuda::ptx::cp_async_mbarrier_arrive_noinc(&state_); }

  /// Says "done reading" to block `rank`. CCCL's form releases at cluster scope, which costs a
  /// fence of all memory that such a signal has no use for.
  __device__ void arrive_in(std::uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(this, rank))
                 : "memory");
  }

  /// Writes pieces of 16 bytes to `slot` in block `rank`, and makes that one arrival at its
  /// barrier.
  template <typename Message>
    requires(alignof(Message) == sizeof(int4))
  __device__ void send_to(std::uint32_t rank, Message& slot, const Message& message) {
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
  __device__ void send_to(std::uint32_t rank, std::uint32_t* slot, std::uint32_t word) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
            peer_address(slot, rank)),
        "r"(word), "r"(peer_address(this, rank))
        : "memory");
  }

  /// Whether `wait` would return at once. If so, this stands for it.
  __device__ bool has_ended(std::uint32_t parity) {
    return ::cuda::ptx::mbarrier_test_wait_parity(&state_, parity);
  }

  /// Returns when the phase of this parity has ended. Parity 1 counts as ended at the start.
  __device__ void wait(std::uint32_t parity) {
#ifdef OCTAVO_CHECKED
    // After some seconds a store to address 0 ends the kernel. `trap` would make ptxas spill the
    // GEMM's sums, and printf would serialise its wgmma.
    constexpr long long kPatienceClocks = 1LL << 33;
    if (::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) return;
    const long long start = clock64();
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
      if (clock64() - start > kPatienceClocks) asm volatile("st.global.u32 [%0], 0;" ::"l"(0ULL));
    }
#else
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
#endif
  }

 private:
  std::uint64_t state_;
};

/// One of the block's 15 numbered barriers, for `threads` in whole warps. It ends when that many
/// have arrived or waited.
__device__ inline void arrive_at(std::uint32_t number, std::uint32_t threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ inline void wait_at(std::uint32_t number, std::uint32_t threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/// Shows initialised barriers to TMA and to the cluster. A barrier over all threads must follow.
__device__ inline void publish_barriers() {
  ::cuda::ptx::fence_mbarrier_init(::cuda::ptx::sem_release, ::cuda::ptx::scope_cluster);
}

}  // namespace octavo::cuda::ptx
