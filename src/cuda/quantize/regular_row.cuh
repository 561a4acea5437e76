// A thread's part of one row, in any number of matrices of the same shape with regular rows.
#pragma once

#include <cstdint>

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

  /// The same columns, further down in matrices that are `height` high.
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

  template <typename T>
  __device__ Chunk<T> load_chunk(const View& matrix, int chunk) const {
    const int offset = chunk * lanes_ * kChunkLength;
    return offset < remaining_ ? Chunk<T>::load_aligned(start<T>(matrix) + offset) : Chunk<T>{};
  }

  template <typename T>
  __device__ void store_chunk(const Chunk<T>& values, const View& matrix, int chunk) const {
    const int offset = chunk * lanes_ * kChunkLength;
    if (offset < remaining_) values.store_aligned(start<T>(matrix) + offset);
  }

  template <typename T>
  __device__ void prefetch(const View& matrix) const {
    zeros<T>().prefetch(start<T>(matrix), 1);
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
