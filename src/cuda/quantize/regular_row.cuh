// A thread's part of one row, in any number of matrices of one shape. Their rows are regular:
// aligned, and made of whole chunks.
#pragma once

#include <cstdint>

#include "cuda/quantize/any_float.cuh"
#include "cuda/quantize/row_run.cuh"
#include "cuda/quantize/row_share.cuh"

namespace octavo::cuda {

template <int Count>
class RegularRow {
 public:
  template <typename T>
  using Run = RowRun<T, Count, true>;

  __device__ RegularRow(const RowShare& share, std::int64_t columns)
      : row_(share.row),
        first_(static_cast<int>(share.first_piece) * kChunkLength),
        lanes_(share.lanes),
        remaining_(share.exists ? static_cast<int>(columns) - first_ : 0) {}

  __device__ std::int64_t index() const { return row_; }
  __device__ bool exists() const { return remaining_ > 0; }
  /// True in one thread of the row.
  __device__ bool leads() const { return exists() && first_ == 0; }

  __device__ bool has_chunk(int chunk) const { return offset(chunk) < remaining_; }
  __device__ int column_of(int chunk) const { return first_ + offset(chunk); }

  /// The same columns, `rows` further down in matrices that are `height` high.
  __device__ RegularRow below(std::int64_t rows, std::int64_t height) const {
    RegularRow lower = *this;
    lower.row_ += rows;
    if (lower.row_ >= height) lower.remaining_ = 0;
    return lower;
  }

  /// The same columns of any other row.
  __device__ RegularRow at(std::int64_t row) const { return below(row - row_, row + 1); }

  template <typename T>
  __device__ Run<T> zeros() const {
    return {lanes_, remaining_};
  }

  template <typename T>
  __device__ Run<T> load(const View& matrix) const {
    Run<T> run = zeros<T>();
    run.load(start<T>(matrix), false, 1, true);
    return run;
  }

  /// Here and in `store_rounded` and `prefetch`, T may be AnyFloat.
  template <typename T>
  __device__ ChunkOf<T> load_chunk(const View& matrix, int chunk) const {
    if constexpr (kIsAnyFloat<T>) {
      return load_chunk_at<T>(matrix, row_, column_of(chunk), has_chunk(chunk));
    } else {
      // Offsets from one start let the chunks share its 64-bit address.
      return has_chunk(chunk) ? Chunk<T>::load_aligned(start<T>(matrix) + offset(chunk))
                              : Chunk<T>{};
    }
  }

  template <typename T>
  __device__ void store_chunk(const Chunk<T>& values, const View& matrix, int chunk) const {
    if (has_chunk(chunk)) values.store_aligned(start<T>(matrix) + offset(chunk));
  }

  template <typename T>
  __device__ void store_rounded(const Chunk<float>& values, const View& matrix, int chunk) const {
    if constexpr (kIsAnyFloat<T>) {
      visit_float(matrix.dtype,
                  [&]<typename Stored>(Stored) { store_rounded<Stored>(values, matrix, chunk); });
    } else {
      store_chunk(Chunk<T>::from([&](int i) { return values[i]; }), matrix, chunk);
    }
  }

  template <typename T>
  __device__ void prefetch(const View& matrix) const {
    if constexpr (kIsAnyFloat<T>) {
      visit_float(matrix.dtype, [&]<typename Stored>(Stored) { prefetch<Stored>(matrix); });
    } else {
      zeros<T>().prefetch(start<T>(matrix), 1);
    }
  }

  template <typename T>
  __device__ void store(const Run<T>& run, const View& matrix) const {
    run.store(start<T>(matrix));
  }

  template <typename T>
  __device__ void cast(const Run<T>& run, float multiplier, const View& codes) const {
    run.cast(multiplier, start<E4M3>(codes), remaining_);
  }

 private:
  __device__ int offset(int chunk) const { return chunk * lanes_ * kChunkLength; }

  template <typename T>
  __device__ T* start(const View& matrix) const {
    return matrix.at<T>(0, row_, 0) + first_;
  }

  std::int64_t row_;
  int first_;
  int lanes_;
  int remaining_;
};

}  // namespace octavo::cuda
