// A tile of a FoldedSparse matrix, with its tokens in their TokenOrder, as patches of bfloat16.
#pragma once

#include "cuda/quantize/tile_lines.cuh"
#include "cuda/sparse/choice.cuh"
#include "plan/sparse_jobs.h"

namespace octavo::cuda {

struct FoldedTiles {
  FoldedSparse source;
  TokenOrder tokens;
  CastOrder order;

  explicit FoldedTiles(const FoldedSparse& folded)
      : source(folded),
        tokens(folded.x.shape.rows),
        order({1, tokens.places(), folded.x.shape.columns}) {}

  Grid grid() const { return {.blocks = order.tiles(), .threads = kTileThreads}; }
};

class FoldedPatchLoader {
 public:
  /// Starts the loads. The first 128 threads also put the tile's factors into `factors`.
  __device__ FoldedPatchLoader(const FoldedTiles& tiles, Element tile, TileLines& factors) {
    const SparseMatrix& x = tiles.source.x;
    const Element at = PatchIndex::own().origin(tile);
    const std::uint8_t* codes = x.codes.at<std::uint8_t>(0, 0, 0) + at.column / 2;
    const std::uint8_t* metadata = x.metadata.at(0, at.column);
    const bool has_columns = at.column < x.shape.columns;
    // Addresses in 64 bits would be a third of these kernels' instructions.
    const auto stride = static_cast<std::uint32_t>(x.codes.strides.row);
    ptx::materialize_global(codes);
    ptx::materialize_global(metadata);
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) {
      const int token = tiles.tokens.token_at(at.row + row);
      const bool exists = token >= 0 && has_columns;
      const std::uint64_t index = static_cast<std::uint32_t>(token);
      codes_[row] = exists ? *reinterpret_cast<const std::uint32_t*>(codes + index * stride) : 0;
      nibbles_[row] = exists ? metadata[index * kStepMetadataBytes] : kEmptyMetadata;
    }
    if (threadIdx.x >= kTileLength) return;
    const std::int64_t token = tiles.tokens.token_at(tile.row + threadIdx.x);
    factors[static_cast<int>(threadIdx.x)] =
        token < 0 ? 0 : *x.scales.at(0, token, 0) * *tiles.source.fold.at(0, token, 0);
  }

  /// The thread's patch, with zeros in the dropped places. Needs a barrier after the loads.
  __device__ Patch<BFloat16> expand(const TileLines& shared_factors) const {
    const PatchLines factors = shared_factors.patches[PatchIndex::own().down];
    Patch<BFloat16> patch;
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) {
      const Chunk<E4M3> codes{{codes_[row]}};
      const std::uint32_t dropped = ptx::Packed<BFloat16>::all(0 * factors[row]);
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const std::uint32_t kept = ptx::pack_pair<BFloat16>(codes[2 * group] * factors[row],
                                                            codes[2 * group + 1] * factors[row]);
        // `sources` has a `prmt` selector byte for each place: 0x54 takes `dropped`, 0x10 the first
        // kept value, and 0x32 the second.
        const auto [first, second] = KeptPlaces::of(nibbles_[row], group);
        const std::uint32_t sources = 0x54545454 ^ 0x44U << 8 * first ^ 0x66U << 8 * second;
        patch.rows[row].words[2 * group] = ptx::prmt(kept, dropped, sources);
        patch.rows[row].words[2 * group + 1] = ptx::prmt(kept, dropped, sources >> 16);
      }
    }
    return patch;
  }

 private:
  std::uint32_t codes_[kChunkLength];
  std::uint32_t nibbles_[kChunkLength];
};

}  // namespace octavo::cuda
