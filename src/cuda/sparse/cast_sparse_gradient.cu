// The backward pass of a pruned squared ReLU, cast by rows into the places of its output.
#include "cuda/jobs.h"
#include "cuda/sparse/choice.cuh"
#include "cuda/sparse/kept_rows.cuh"

namespace octavo::cuda {
namespace {

/// Picks out of a piece the values that its metadata keeps.
template <typename In>
__device__ Chunk<In> kept_of(const Chunk<In> (&piece)[2], std::uint32_t nibbles) {
  Chunk<In> kept;
#pragma unroll
  for (int group = 0; group < kPieceLength / kSparseGroup; ++group) {
    const auto [first, second] = KeptPlaces::of(nibbles, group);
    const std::uint32_t* const words = &piece[group / 2].words[group % 2 * Chunk<In>::kWords / 2];
    if constexpr (sizeof(In) == 2) {
      // Place p is bytes 2p and 2p + 1.
      kept.words[group] = ptx::prmt(words[0], words[1], first * 0x22 + second * 0x2200 + 0x1010);
    } else {
      kept.words[2 * group] = first == 0 ? words[0] : first == 1 ? words[1] : words[2];
      kept.words[2 * group + 1] = second == 3 ? words[3] : second == 2 ? words[2] : words[1];
    }
  }
  return kept;
}

template <typename In>
struct Differentiated {
  using Job = SparseGradientJob;
  using Held = float;

  __device__ static float finish(float value) { return infinity_to_nan(value); }

  template <int Count>
  __device__ static void keep(const Job& job, const RowPieces& pieces,
                              Chunk<float> (&kept)[Count]) {
    const SparseMatrix& activation = job.activation;
    const RowShare& share = pieces.share();
    const auto gradient_at = pieces.in_rows<const In>(job.rows.x);
    const auto codes_at = pieces.in_codes(activation.codes);
    const auto metadata_at = pieces.in_metadata(activation.metadata);
    Chunk<In> gradients[Count][2];
    Chunk<E4M3> codes[Count];
    std::uint32_t nibbles[Count] = {};
#pragma unroll
    for (int piece = 0; piece < Count; ++piece) {
      if (pieces.remaining(piece) <= 0) continue;
      gradients[piece][0] = Chunk<In>::load_aligned(gradient_at(piece));
      gradients[piece][1] = Chunk<In>::load_aligned(gradient_at(piece) + kChunkLength);
      codes[piece] = Chunk<E4M3>::load_aligned(codes_at(piece));
      nibbles[piece] = *metadata_at(piece);
    }
    const float factor = share.exists ? 2 * sqrtf(*activation.scales.at(0, share.row, 0)) : 0;
#pragma unroll
    for (int piece = 0; piece < Count; ++piece) {
      const Chunk<In> gradient = kept_of(gradients[piece], nibbles[piece]);
      codes[piece].keep_first(pieces.remaining_codes(piece));
      kept[piece] = Chunk<float>::from([&](int i) {
        const float code = codes[piece][i];
        return code == 0 ? 0 : gradient[i] * ptx::sqrt_approx(code) * factor;
      });
    }
  }
};

}  // namespace

void cast_sparse_gradient(const SparseGradientJob& job, cudaStream_t stream) {
  visit_float(job.rows.x.dtype,
              [&]<typename In>(In) { cast_kept_rows<In, Differentiated<In>>(job, stream); });
}

}  // namespace octavo::cuda
