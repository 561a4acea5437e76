// The first of two passes that prune along tokens: each feature's amax and non-zeros. Its atomics
// are exact, so the result is deterministic.
#include "cuda/jobs.h"
#include "cuda/quantize/tile_amax.cuh"
#include "cuda/sparse/folded_tile.cuh"

namespace octavo::cuda {
namespace {

__device__ PatchLines count_non_zeros(const Patch<BFloat16>& x) {
  using Math = ptx::Packed<BFloat16>;
  PatchLines counts;
#pragma unroll
  for (int word = 0; word < Chunk<BFloat16>::kWords; ++word) {
    std::uint32_t pair = kChunkLength * Math::kOnes;
#pragma unroll
    for (const Chunk<BFloat16>& row : x.rows) {
      pair -= Math::at_least(0, row.words[word] & Math::kMagnitudes) & Math::kOnes;
    }
    counts[2 * word] = static_cast<float>(pair & 0xFFFF);
    counts[2 * word + 1] = static_cast<float>(pair >> 16);
  }
  return counts;
}

__global__ void __launch_bounds__(kTileThreads, 4)
    measure_features_kernel(const __grid_constant__ FoldedTiles tiles, float* const amax,
                            std::uint32_t* const non_zeros) {
  __shared__ TileLines factors;
  __shared__ LineReduction largest;
  __shared__ LineReduction counts;
  const Element tile = tiles.order.origin(blockIdx.x);

  wait_for_earlier_kernels();
  const FoldedPatchLoader loader(tiles, tile, factors);
  __syncthreads();
  const Patch<BFloat16> x = loader.expand(factors);
  measure_lines<false>([&](int row) { return x.rows[row]; }, largest);
  counts.put(PatchIndex::own().across, PatchIndex::own().down, count_non_zeros(x));
  __syncthreads();

  const int line = static_cast<int>(threadIdx.x % kTileLength);
  const std::int64_t feature = tile.column + line;
  if (feature >= tiles.source.x.shape.columns) return;
  if (threadIdx.x < kTileLength) {
    atomicMax(reinterpret_cast<std::uint32_t*>(amax + feature),
              magnitude_bits(largest.largest(line)));
  } else {
    atomicAdd(non_zeros + feature, static_cast<std::uint32_t>(counts.sum(line)));
  }
}

}  // namespace

void measure_features(const FeatureJob& job, cudaStream_t stream) {
  const FoldedTiles tiles(job.source);
  launch(measure_features_kernel, tiles.grid(), stream, tiles, job.amax, job.non_zeros);
}

}  // namespace octavo::cuda
