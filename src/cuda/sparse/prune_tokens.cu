// Prunes along tokens and transposes. A patch is two groups high, and a word holds one place of two
// features, so the groups are ranked in place. Only the kept codes are transposed.
#include "cuda/jobs.h"
#include "cuda/sparse/folded_tile.cuh"

namespace octavo::cuda {
namespace {

/// One feature's kept codes and metadata within a patch.
struct PrunedColumn {
  std::uint32_t codes;
  std::uint8_t nibbles;
};

/// The two groups of each of two neighbouring features.
class FeaturePair {
 public:
  __device__ FeaturePair(const Patch<BFloat16>& x, int word)
      : groups_{places(x, 0, word), places(x, kSparseGroup, word)},
        choices_{groups_[0].choose(Math::kMagnitudes), groups_[1].choose(Math::kMagnitudes)} {}

  template <bool Dropped>
  __device__ PrunedColumn column(int lane, float multiplier) const {
    const SparseChoice upper = Dropped ? choices_[0].others() : choices_[0];
    const SparseChoice lower = Dropped ? choices_[1].others() : choices_[1];
    const Chunk<BFloat16> kept{{groups_[0].first(upper), groups_[0].second(upper),
                                groups_[1].first(lower), groups_[1].second(lower)}};
    const auto codes =
        Chunk<E4M3>::from([&](int i) { return kept[i % 4 * 2 + lane] * multiplier; });
    const std::uint32_t nibbles = upper.nibble(Math::kOnes) | lower.nibble(Math::kOnes << 4);
    return {codes.words[0], static_cast<std::uint8_t>(nibbles >> 16 * lane)};
  }

 private:
  using Math = ptx::Packed<BFloat16>;

  __device__ static Places<BFloat16> places(const Patch<BFloat16>& x, int row, int word) {
    return {{x.rows[row].words[word], x.rows[row + 1].words[word], x.rows[row + 2].words[word],
             x.rows[row + 3].words[word]}};
  }

  Places<BFloat16> groups_[2];
  SparseChoice choices_[2];
};

/// Collects each feature's output from the 16 patches down a tile, to store it in whole sectors.
class PrunedStaging {
 public:
  __device__ void put(const PrunedColumn (&columns)[kChunkLength]) {
    const auto [down, across] = PatchIndex::own();
    auto* const codes = reinterpret_cast<uint4*>(&codes_[down][across * kChunkLength]);
    std::uint32_t nibbles[2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const PrunedColumn* const four = &columns[4 * half];
      codes[half] = {four[0].codes, four[1].codes, four[2].codes, four[3].codes};
#pragma unroll
      for (int i = 0; i < 4; ++i) nibbles[half] |= std::uint32_t{four[i].nibbles} << 8 * i;
    }
    *reinterpret_cast<uint2*>(&nibbles_[down][across * kChunkLength]) = {nibbles[0], nibbles[1]};
  }

  /// Stores the tile, after a barrier. A run is 32 places, and so four patches.
  __device__ void write(const SparseMatrix& out, Element tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto line = static_cast<int>(half * kTileLength / 2 + threadIdx.x / 4);
      const auto run = static_cast<int>(threadIdx.x % 4);
      if (tile.column + line >= out.shape.rows) break;
      E4M3* const to = out.codes.at<E4M3>(0, tile.column + line, 0) + tile.row / 2;
      reinterpret_cast<uint4*>(to)[run] = {codes_[4 * run][line], codes_[4 * run + 1][line],
                                           codes_[4 * run + 2][line], codes_[4 * run + 3][line]};
    }
    // In memory, the metadata of run r is followed by that of run r + 2.
    const auto line = static_cast<int>(threadIdx.x / 2);
    const auto run = static_cast<int>(threadIdx.x % 2);
    if (tile.column + line >= out.shape.rows) return;
    std::uint32_t words[2] = {};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      words[i / 4] |= std::uint32_t{nibbles_[4 * (run + i / 4 * 2) + i % 4][line]} << i % 4 * 8;
    }
    *reinterpret_cast<uint2*>(out.metadata.at(tile.column + line, tile.row + 32 * run)) = {
        words[0], words[1]};
  }

 private:
  // The padding avoids bank conflicts between the rows that neighbouring lanes read.
  alignas(16) std::uint32_t codes_[kPatchesAcross][kTileLength + 4];
  alignas(8) std::uint8_t nibbles_[kPatchesAcross][kTileLength + 8];
};

struct FeatureTerms {
  TileLines multipliers;
  alignas(16) int remainder_rows[kTileLength];

  /// Finds a feature's multiplier and remainder row. Only the top row of tiles writes the scales.
  __device__ void find(const TokenPruneJob& job, Element tile, int line) {
    const std::int64_t feature = tile.column + line;
    const bool exists = feature < job.out.shape.rows;
    const int row = exists ? job.row_of_feature[feature] : -1;
    const Scaling scaling = job.rule(exists ? job.amax[feature] : 0);
    multipliers[line] = scaling.multiplier;
    remainder_rows[line] = row;
    if (tile.row != 0) return;
    if (exists) *job.out.scales.at(0, feature, 0) = scaling.scale;
    if (row >= 0) *job.remainder.scales.at(0, row, 0) = scaling.scale;
  }
};

__global__ void __launch_bounds__(kTileThreads, 3)
    prune_tokens_kernel(const __grid_constant__ TokenPruneJob job,
                        const __grid_constant__ FoldedTiles tiles) {
  __shared__ TileLines factors;
  __shared__ FeatureTerms terms;
  __shared__ PrunedStaging staging;
  const Element tile = tiles.order.origin(blockIdx.x);

  wait_for_earlier_kernels();
  const FoldedPatchLoader loader(tiles, tile, factors);
  if (threadIdx.x >= kTileLength)
    terms.find(job, tile, static_cast<int>(threadIdx.x) - kTileLength);
  __syncthreads();
  const Patch<BFloat16> x = loader.expand(factors);

  const std::int64_t place = PatchIndex::own().origin(tile).row;
  const View& rest = job.remainder.codes;
  std::uint8_t* rest_codes = rest.at<std::uint8_t>(0, 0, 0) + place / 2;
  std::uint8_t* rest_metadata = job.remainder.metadata.at(0, place);
  const auto rest_stride = static_cast<std::uint32_t>(rest.strides.row);
  ptx::materialize_global(rest_codes);
  ptx::materialize_global(rest_metadata);
  PrunedColumn columns[kChunkLength];
#pragma unroll
  for (int word = 0; word < Chunk<BFloat16>::kWords; ++word) {
    const FeaturePair pair(x, word);
#pragma unroll
    for (int lane = 0; lane < 2; ++lane) {
      const int line = PatchIndex::own().across * kChunkLength + 2 * word + lane;
      const float multiplier = terms.multipliers[line];
      columns[2 * word + lane] = pair.column<false>(lane, multiplier);
      // Few features have a remainder, so it isn't worth staging.
      if (terms.remainder_rows[line] < 0) continue;
      const std::uint64_t row = static_cast<std::uint32_t>(terms.remainder_rows[line]);
      const PrunedColumn dropped = pair.column<true>(lane, multiplier);
      *reinterpret_cast<std::uint32_t*>(rest_codes + row * rest_stride) = dropped.codes;
      rest_metadata[row * kStepMetadataBytes] = dropped.nibbles;
    }
  }
  staging.put(columns);
  __syncthreads();
  staging.write(job.out, tile);
}

}  // namespace

void prune_tokens(const TokenPruneJob& job, cudaStream_t stream) {
  const FoldedTiles tiles(job.source);
  launch(prune_tokens_kernel, tiles.grid(), stream, job, tiles);
}

}  // namespace octavo::cuda
