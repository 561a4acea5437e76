// A consumer thread's view of a 2:4 sparse `a`: its codes, and the metadata that it hands to
// `wgmma`.
//
// A stage holds only b, in two boxes of 128 x 128, and the widest tile takes two stages a step. `a`
// comes with a step's first stage, and needs no barriers of its own: when that stage is free to be
// filled, so is the slot of `a` that was used three steps before.
#pragma once

#include "cuda/gemm/config.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class SparseOperand {
 public:
  /// In a step.
  static constexpr int kProducts = kSparseStepLength / ptx::kSparseWgmmaDepth;

  __device__ SparseOperand(SharedMemory<Config>& shared, int consumer_warp)
      : codes_(&shared.a[0][consumer_warp / kWarpgroupWarps * ptx::kWgmmaRows * kGemmStepLength]) {
    // Four lanes share two rows: an odd lane has the lower, and the last two have the odd runs.
    const int lane = ptx::lane();
    const int row = consumer_warp * kWarpRows + lane / 4 + lane % 2 * 8;
    metadata_ = &shared.metadata[0][row * 2 + lane / 2 % 2];
  }

  /// Once the step's first stage has landed.
  __device__ void read_metadata() {
    const uint4 four = metadata_[at_.slot * Config::kMetadataPieces];
    words_[0] = four.x;
    words_[1] = four.y;
    words_[2] = four.z;
    words_[3] = four.w;
#pragma unroll
    for (std::uint32_t& word : words_) asm volatile("" : "+r"(word)::"memory");
  }

  /// Starts products `First` to `Last` - 1 of the step. `b` is where the first one's begins.
  template <int First, int Last, int Count>
  __device__ void start(float (&sums)[Count], ptx::MatrixDescriptor b, bool accumulate) const {
    constexpr int kInBox = kSwizzleRowBytes / ptx::kSparseWgmmaDepth;
    ptx::pin(sums);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < Last - First; ++i) {
      ptx::sparse_wgmma<typename Config::B>(
          sums, codes_.moved(ptx::kWgmmaDepth, First + i),
          b.moved(kSparseBoxBytes, i / kInBox).moved(ptx::kSparseWgmmaDepth, i % kInBox),
          words_[First + i], accumulate || i > 0);
    }
    ptx::wgmma_commit();
  }

  __device__ void next_step() {
    at_.advance();
    codes_ = codes_.moved(Config::kABytes, at_.slot == 0 ? 1 - Config::kASlots : 1);
  }

 private:
  ptx::MatrixDescriptor codes_;
  const uint4* metadata_;
  std::uint32_t words_[kProducts] = {};
  RingPosition<Config::kASlots> at_;
};

}  // namespace octavo::cuda::gemm
