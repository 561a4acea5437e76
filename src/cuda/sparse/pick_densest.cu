// Picks the densest features in one block. A radix select finds the lowest count that is picked,
// and a scan then numbers the picks.
#include <cub/block/block_scan.cuh>

#include "cuda/jobs.h"
#include "cuda/quantize/row_reduction.cuh"
#include "cuda/runtime/launch.cuh"

namespace octavo::cuda {
namespace {

constexpr int kThreads = kMaxRowCastThreads;

/// Combines `term(count)` over all features. Every thread gets the result.
template <typename Combine, typename Term>
__device__ std::uint32_t over_features(const DensestJob& job, const Term& term) {
  __shared__ RowReduction<Combine> reduction;
  std::uint32_t own = 0;
#pragma unroll 8
  for (int feature = static_cast<int>(threadIdx.x); feature < job.features; feature += kThreads) {
    own = Combine::of(own, term(job.non_zeros[feature]));
  }
  const std::uint32_t all = reduction.in_block(own);
  __syncthreads();
  return all;
}

struct Count {
  using Word = std::uint32_t;

  __device__ static Word of(Word a, Word b) { return a + b; }
  __device__ static Word of_warp(Word own) { return __reduce_add_sync(kWholeWarp, own); }
};

__global__ void __launch_bounds__(kThreads)
    pick_densest_kernel(const __grid_constant__ DensestJob job) {
  using Scan = cub::BlockScan<std::uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage scan;
  const auto wanted = static_cast<std::uint32_t>(job.count);
  wait_for_earlier_kernels();

  const std::uint32_t max_count =
      over_features<Largest>(job, [](std::uint32_t count) { return count; });
  std::uint32_t threshold = 0;
  for (int bit = 31 - __clz(static_cast<int>(max_count)); bit >= 0; --bit) {
    const std::uint32_t tried = threshold | 1U << bit;
    const auto reaches = [&](std::uint32_t count) { return count >= tried; };
    if (over_features<Count>(job, reaches) >= wanted) threshold = tried;
  }
  const auto exceeds = [&](std::uint32_t count) { return count > threshold; };
  const std::uint32_t ties = wanted - over_features<Count>(job, exceeds);

  // One scan counts the features above the threshold in its low 16 bits, and the ties in its high
  // ones.
  std::uint32_t above_before = 0;
  std::uint32_t tied_before = 0;
  for (int first = 0; first < job.features; first += kThreads) {
    const int feature = first + static_cast<int>(threadIdx.x);
    const bool exists = feature < job.features;
    const bool is_above = exists && job.non_zeros[feature] > threshold;
    const bool is_tied = exists && job.non_zeros[feature] == threshold;
    std::uint32_t before = 0;
    std::uint32_t total = 0;
    Scan(scan).ExclusiveSum(std::uint32_t{is_above} | std::uint32_t{is_tied} << 16, before, total);
    const std::uint32_t tied = tied_before + (before >> 16);
    const auto row = static_cast<int>(above_before + (before & 0xFFFF) + min(tied, ties));
    const bool is_picked = is_above || (is_tied && tied < ties);
    if (is_picked) job.feature_of_row[row] = feature;
    if (exists) job.row_of_feature[feature] = is_picked ? row : -1;
    above_before += total & 0xFFFF;
    tied_before += total >> 16;
    __syncthreads();
  }
}

}  // namespace

void pick_densest(const DensestJob& job, cudaStream_t stream) {
  launch(pick_densest_kernel, {.threads = kThreads}, stream, job);
}

}  // namespace octavo::cuda
