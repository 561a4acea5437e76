// Activates, ranks and casts rows in one read.
#include "cuda/jobs.h"
#include "cuda/quantize/pruning_counter.cuh"
#include "cuda/sparse/choice.cuh"
#include "cuda/sparse/kept_rows.cuh"

namespace octavo::cuda {
namespace {

/// `Regular` rows are aligned, and made of whole pieces.
template <typename In, bool Squares, bool Regular>
struct Pruned {
  using Job = SparsifyJob;
  using Held = In;
  using Math = ptx::Packed<In>;

  __device__ static float finish(float value) {
    return Squares ? infinity_to_nan(value * value) : value;
  }

  template <int Count>
  __device__ static void keep(const Job& job, const RowPieces& pieces, Chunk<In> (&kept)[Count]) {
    PruningCounter counter;
    const auto metadata = pieces.in_metadata(job.metadata);
    const auto keep_piece = [&](int piece, const Chunk<In>& left, const Chunk<In>& right) {
      Chunk<In> values;
      const std::uint32_t nibbles =
          prune(left, job.keep, values.words, 1) |
          prune(right, job.keep, values.words + Chunk<In>::kWords / 2, 1 << 8);
      if (pieces.has_metadata(piece) && !job.rows.amax_only) {
        *metadata(piece) = static_cast<std::uint16_t>(nibbles | nibbles >> 16);
      }
      if constexpr (Squares) {
        counter.add(left);
        counter.add(right);
      }
      return values;
    };

    if constexpr (Regular) {
      const auto values = pieces.in_rows<const In>(job.rows.x);
      Chunk<In> chunks[Count][2];
#pragma unroll
      for (int piece = 0; piece < Count; ++piece) {
        if (pieces.remaining(piece) <= 0) continue;
        chunks[piece][0] = Chunk<In>::load_aligned(values(piece));
        chunks[piece][1] = Chunk<In>::load_aligned(values(piece) + kChunkLength);
      }
#pragma unroll
      for (int piece = 0; piece < Count; ++piece) {
        kept[piece] = keep_piece(piece, chunks[piece][0], chunks[piece][1]);
      }
    } else {
#pragma unroll 1
      for (int piece = 0; piece < Count; ++piece) {
        Chunk<In> values =
            keep_piece(piece, load_any(job, pieces, piece, 0), load_any(job, pieces, piece, 1));
        const int inside = max(pieces.remaining(piece), 0);
        values.keep_first(inside / kSparseGroup * kSparseKept +
                          min(inside % kSparseGroup, int{kSparseKept}));
#pragma unroll
        for (int i = 0; i < Count; ++i) kept[i] = i + 1 < Count ? kept[i + 1] : values;
      }
    }
    if (Squares && !job.rows.amax_only) counter.flush(job.counts, pieces.stacked_row());
  }

 private:
  /// Leaves the four kept values in `kept`, and returns the chunk's byte of metadata times `unit`.
  /// Its bits may lie in either half of the word.
  __device__ static std::uint32_t prune(Chunk<In> chunk, Keep keep, std::uint32_t* kept,
                                        std::uint32_t unit) {
    const std::uint32_t key_bits = Squares || keep == Keep::value ? ~0U : Math::kMagnitudes;
#pragma unroll
    for (std::uint32_t& word : chunk.words) {
      word = Squares ? Math::rectified(word) : Math::infinities_to_nan(word);
    }
    const std::uint32_t* const words = chunk.words;
    if constexpr (Math::kIsPair) {
      constexpr std::uint32_t kLows = 0x5410;
      constexpr std::uint32_t kHighs = 0x7632;
      const Places<In> both{
          {__byte_perm(words[0], words[2], kLows), __byte_perm(words[0], words[2], kHighs),
           __byte_perm(words[1], words[3], kLows), __byte_perm(words[1], words[3], kHighs)}};
      const SparseChoice choice = both.choose(key_bits);
      kept[0] = __byte_perm(both.first(choice), both.second(choice), kLows);
      kept[1] = __byte_perm(both.first(choice), both.second(choice), kHighs);
      return choice.nibble(0x00100001 * unit);
    } else {
      std::uint32_t nibbles = 0;
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        const std::uint32_t* const own = words + group * kSparseGroup;
        const Places<In> places{{own[0], own[1], own[2], own[3]}};
        const SparseChoice choice = places.choose(key_bits);
        kept[2 * group] = places.first(choice);
        kept[2 * group + 1] = places.second(choice);
        nibbles |= choice.nibble(unit << 4 * group);
      }
      return nibbles;
    }
  }

  /// Loads a chunk of any layout. Positions past the row's end get a value that ranks lowest.
  __device__ static Chunk<In> load_any(const Job& job, const RowPieces& pieces, int piece,
                                       int half) {
    const View& x = job.rows.x;
    const int count = pieces.remaining(piece) - half * kChunkLength;
    Chunk<In> chunk;
    if (count > 0) {
      chunk = load_unaligned<In>(x.at<In>(pieces.share().batch, pieces.share().row,
                                          pieces.column(piece) + half * kChunkLength),
                                 x.strides.column, count,
                                 count >= 2 * kChunkLength && pieces.column(piece) + half > 0);
    }
    if (job.keep == Keep::magnitude || count >= kChunkLength) return chunk;
    return Chunk<In>::from([&](int i) { return i < count ? chunk[i] : -kLargest<In>; });
  }
};

template <bool Squares, bool Regular>
void launch_rows(const SparsifyJob& job, cudaStream_t stream) {
  visit_float(job.rows.x.dtype, [&]<typename In>(In) {
    cast_kept_rows<In, Pruned<In, Squares, Regular>>(job, stream);
  });
}

}  // namespace

void sparsify(const SparsifyJob& job, cudaStream_t stream) {
  const View& x = job.rows.x;
  const bool regular = has_aligned_rows(x) && x.shape.columns % kPieceLength == 0;
  if (job.activation == SparseActivation::relu2) {
    (regular ? launch_rows<true, true> : launch_rows<true, false>)(job, stream);
  } else {
    (regular ? launch_rows<false, true> : launch_rows<false, false>)(job, stream);
  }
}

}  // namespace octavo::cuda
