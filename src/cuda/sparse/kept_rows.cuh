// The row cast on the values that 2:4 keeps. A thread takes pieces of 16 columns, and holds the
// eight kept values of each from their load to their cast.
#pragma once

#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/row_scaling.cuh"
#include "plan/row_cast_plan.h"
#include "plan/sparse_jobs.h"

namespace octavo::cuda {

/// A thread's pieces of its row.
class RowPieces {
 public:
  __device__ RowPieces(const RowShare& share, Shape shape, int count)
      : share_(share),
        stacked_row_(share.batch * shape.rows + share.row),
        remaining_(share.exists ? reach(shape.columns, count) : 0),
        described_(share.exists ? reach(round_up(shape.columns, kSparseStepLength), count) : 0) {}

  __device__ const RowShare& share() const { return share_; }
  __device__ std::int64_t stacked_row() const { return stacked_row_; }
  __device__ std::int64_t column(int piece) const { return first() + offset(piece); }
  /// The columns from the piece's start to the row's end, maybe negative.
  __device__ int remaining(int piece) const { return remaining_ - offset(piece); }
  __device__ int remaining_codes(int piece) const {
    return ceil_div(remaining(piece), kSparseGroup) * kSparseKept;
  }
  __device__ bool has_metadata(int piece) const { return offset(piece) < described_; }

  // Each of these returns a function from a piece to its address. Computed from scratch for each
  // piece, the addresses would take a quarter of the kernel's instructions.

  template <typename T>
  __device__ auto in_rows(const View& view) const {
    T* const start = view.at<T>(share_.batch, share_.row, 0) + first();
    return [=, this](int piece) { return start + offset(piece); };
  }
  __device__ auto in_codes(const View& view) const {
    E4M3* const start = view.at<E4M3>(share_.batch, share_.row, 0) + (first() >> 1);
    return [=, this](int piece) { return start + (offset(piece) >> 1); };
  }
  /// The first column and the pieces' offsets have no bit in common, so their addresses add up.
  __device__ auto in_metadata(const Metadata& metadata) const {
    std::uint8_t* start = metadata.at(stacked_row_, first());
    ptx::materialize_global(start);
    return [=, this](int piece) {
      return reinterpret_cast<std::uint16_t*>(start + metadata.offset(0, offset(piece)));
    };
  }

 private:
  __device__ std::int64_t first() const { return share_.first_piece * kPieceLength; }
  __device__ int offset(int piece) const { return piece * share_.lanes * kPieceLength; }
  __device__ int reach(std::int64_t columns, int count) const {
    return count_inside(first(), columns, count * kWarpThreads * kPieceLength);
  }

  const RowShare& share_;
  std::int64_t stacked_row_;
  int remaining_;
  int described_;
};

/// `Source` defines its `Job` type, and the type `Held` of the values kept in registers. Its `keep`
/// fills the held chunks. Its `finish` turns a held value into the one that is cast, and must
/// preserve their order.
template <typename Source, int Count, bool IsLong>
__global__ void __launch_bounds__(kMaxRowCastThreads, 1)
    cast_kept_rows_kernel(const __grid_constant__ typename Source::Job job,
                          const __grid_constant__ RowLaunch launch) {
  __shared__ RowReduction<Largest> row_amax;
  const RowCastJob& rows = job.rows;
  RowShare share = launch.own(rows, Count);
  // As in cast_rows.cu, a constant lane count makes the offsets of long rows immediates.
  if constexpr (IsLong) share.lanes = kWarpThreads;
  const RowPieces pieces(share, rows.x.shape, Count);
  const RowScaling scaling(rows, share, launch.cluster_size, row_amax);

  wait_for_earlier_kernels();
  Chunk<typename Source::Held> kept[Count];
  Source::keep(job, pieces, kept);
  reset_counters(rows.reset);

  const auto largest = [&] {
    Magnitudes<typename Source::Held> magnitudes;
#pragma unroll
    for (const auto& chunk : kept) magnitudes.raise(chunk);
    return magnitude_bits(Source::finish(float_from_bits(magnitudes.largest_bits())));
  };
  const float multiplier = rows.form.source == ScaleSource::given
                               ? scaling.given_multiplier()
                               : scaling.find_multiplier(largest);
  if (rows.amax_only) return;
  const auto codes = pieces.in_codes(rows.form.codes);
#pragma unroll
  for (int piece = 0; piece < Count; ++piece) {
    if (pieces.remaining(piece) <= 0) return;
    Chunk<E4M3>::from([&](int i) {
      return Source::finish(kept[piece][i]) * multiplier;
    }).store(codes(piece), pieces.remaining_codes(piece));
  }
}

template <typename In, typename Source>
void cast_kept_rows(const typename Source::Job& job, cudaStream_t stream) {
  constexpr int kMax = kMaxRowCastBytesPerThread / (2 * sizeof(Chunk<In>));
  const RowLaunch rows(job.rows);
  launch(job.rows.plan.chunks_per_thread == 2 * kMax
             ? cast_kept_rows_kernel<Source, kMax, true>
             : cast_kept_rows_kernel<Source, kMax / 2, false>,
         rows.grid(), stream, job, rows);
}

}  // namespace octavo::cuda
