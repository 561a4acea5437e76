// A consumer warp takes its 16 rows of a tile through the job's `finish`, in their registers.
#pragma once

#include "cuda/gemm/config.cuh"
#include "cuda/ptx/convert.cuh"
#include "numerics/scale_rule.h"

namespace octavo::cuda::gemm {

/// Every lane of the warp takes part. A maximum is the same in any order.
__device__ inline void raise_amax_by_warp(float* amax, float own) {
  const std::uint32_t bits = __reduce_max_sync(kWholeWarp, magnitude_bits(own));
  // Nothing waits for the answer, as it would for a look at the old value first.
  if (ptx::lane() == 0) atomicMax(reinterpret_cast<std::uint32_t*>(amax), bits);
}

template <int Count>
__device__ void activate_all(const Finish& finish, float (&sums)[Count]) {
  if (!finish.activation) return;
  visit_activation<Activation::relu>(*finish.activation, [&]<Activation Kind>() {
#pragma unroll
    for (float& sum : sums) sum = activate<Kind>(sum).value;
  });
}

/// The conversion to FP8 saturates them.
template <int Count>
__device__ void mark_infinities(const Finish& finish, float (&sums)[Count]) {
  if (!finish.marks_infinities()) return;
#pragma unroll
  for (float& sum : sums) sum = infinity_to_nan(sum);
}

template <typename Config>
class Finisher {
 public:
  using Totals = Config::Totals;

  __device__ Finisher(const Finish& finish, SharedMemory<Config>& shared, int warp_row)
      : finish_(finish), shared_(shared), warp_row_(warp_row) {}

  /// The output ring is full at `at`, before and after.
  __device__ void run(Totals& totals, RingPosition<1>& at) const {
    if (finish_.residual.data != nullptr) {
      // Results and residuals take turns in the same rows, but not by the same lanes. The ring
      // already orders the last results before this, but through TMA, which racecheck can't follow.
      __syncwarp();
      visit_float(finish_.residual.dtype, [&]<typename T>(T) { add_residual<T>(totals, at); });
      __syncwarp();
    }
    activate_all(finish_, totals);
    if (finish_.amax != nullptr) raise_amax_by_warp(finish_.amax, own_amax(totals));
    mark_infinities(finish_, totals);
  }

 private:
  /// From `Column` on, in the rounds in which the courier fetches it.
  template <typename T, int Column = 0>
  __device__ void add_residual(Totals& totals, RingPosition<1>& at) const {
    constexpr int kSliceColumns = kSwizzleRowBytes / sizeof(T);
    constexpr int kEnd = Column + Config::kOutputSlices * kSliceColumns;
#pragma unroll
    for (int i = 0; i < Config::kOutputSlices; ++i) {
      add_slice<T>(&shared_.slices[i][warp_row_ * kSwizzleRowBytes],
                   &totals[(Column + i * kSliceColumns) / 2]);
    }
    if constexpr (kEnd < Config::kTileColumns) {
      shared_.output_ring.release(at);
      at.advance();
      shared_.output_ring.wait_until_full(at);
      add_residual<T, kEnd>(totals, at);
    }
  }

  template <typename T>
  __device__ static void add_slice(const std::uint8_t* rows, float* sums) {
    const int lane = ptx::lane();
#pragma unroll
    for (int byte = 0; byte < kSwizzleRowBytes; byte += 32) {
      constexpr int kCount = 16 / sizeof(T);
      T values[kCount];
      if constexpr (std::is_same_v<T, float>) {
        const std::uint8_t* const upper = rows + pair_offset(lane, byte, sizeof(T));
        const float2 pairs[] = {*reinterpret_cast<const float2*>(upper),
                                *reinterpret_cast<const float2*>(upper + kLowerPairBytes)};
        memcpy(values, pairs, sizeof(values));
      } else {
        const uint4 pairs = ptx::load_matrices(rows + matrix_row_offset(lane, byte));
        memcpy(values, &pairs, sizeof(values));
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[byte / sizeof(T) / 2 + i] += to_float(values[i]);
    }
  }

  /// Past the output's edges, totals hold anything.
  __device__ float own_amax(const Totals& totals) const {
    const int rows = shared_.finish_terms.rows - warp_row_ - ptx::lane() / 4;
    const int columns = shared_.finish_terms.columns - ptx::lane() % 4 * 2;
    float of_rows[2] = {};
#pragma unroll
    for (int i = 0; i < Config::kTileColumns / 2; ++i) {
      float& largest = of_rows[i / 2 % 2];
      if (i / kGroupSums * kGroupColumns + i % 2 < columns) {
        largest = ptx::max_or_nan(largest, fabsf(totals[i]));
      }
    }
    return ptx::max_or_nan(rows > 0 ? of_rows[0] : 0.0F, rows > 8 ? of_rows[1] : 0.0F);
  }

  const Finish& finish_;
  SharedMemory<Config>& shared_;
  int warp_row_;
};

}  // namespace octavo::cuda::gemm
