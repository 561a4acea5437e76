// A warp caps the folds of one tile. Each lane holds a token of each of the tile's four masks.
#include "cuda/jobs.h"
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/launch.cuh"

namespace octavo::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kTokensPerLane = Outliers::kMasksPerTile;
static_assert(Outliers::kTokensPerMask == kWarpThreads);

__device__ int count_at_least(const float (&scales)[kTokensPerLane], std::uint32_t bits) {
  int count = 0;
#pragma unroll
  for (const float scale : scales) count += magnitude_bits(scale) >= bits ? 1 : 0;
  return __reduce_add_sync(kWholeWarp, count);
}

/// The median, by a radix select: the largest exponent that more than half of the scales reach.
__device__ float median_scale(const float (&scales)[kTokensPerLane]) {
  const int half = count_at_least(scales, bits_of(kMinScale) + 1) / 2;
  std::uint32_t median = 0;
#pragma unroll
  for (std::uint32_t bit = 1U << 30; (bit & kInfinityBits) != 0; bit >>= 1) {
    if (count_at_least(scales, median | bit) > half) median |= bit;
  }
  return float_from_bits(median);
}

__global__ void __launch_bounds__(kWarps* kWarpThreads)
    find_outliers_kernel(const __grid_constant__ FindOutliersJob job) {
  const std::int64_t tile = std::int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpThreads;
  wait_for_earlier_kernels();
  if (tile >= job.outliers.tiles) return;

  const Interval tokens = job.tokens_of(tile);
  const auto token_at = [&](int i) { return tokens.begin + i * kWarpThreads + ptx::lane(); };
  float scales[kTokensPerLane];
#pragma unroll
  for (int i = 0; i < kTokensPerLane; ++i) {
    scales[i] = token_at(i) < tokens.end ? *job.scales.at(0, token_at(i), 0) : 0.0F;
  }
  const float median = median_scale(scales);
#pragma unroll
  for (int i = 0; i < kTokensPerLane; ++i) {
    const float fold = capped_fold(scales[i], median);
    const bool is_outlier = fold < scales[i];
    const std::uint32_t mask = __ballot_sync(kWholeWarp, is_outlier);
    const std::int64_t index = tile * Outliers::kMasksPerTile + i;
    if (token_at(i) < tokens.end) job.folds[token_at(i)] = fold;
    if (is_outlier) job.outliers.excess[index * kWarpThreads + ptx::lane()] = scales[i] / fold - 1;
    if (ptx::lane() == 0) job.outliers.masks[index] = mask;
  }
}

}  // namespace

void find_outliers(const FindOutliersJob& job, cudaStream_t stream) {
  launch(find_outliers_kernel,
         {.blocks = ceil_div(job.outliers.tiles, kWarps), .threads = kWarps * kWarpThreads}, stream,
         job);
}

}  // namespace octavo::cuda
