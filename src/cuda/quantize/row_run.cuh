// A thread's chunks of a row, in registers from their load to their cast.
//
// Loads are aligned to 16 bytes wherever the row starts, so each chunk may begin a few elements
// early. The chunks are realigned only after the cast, when there are fewer bytes to move.
#pragma once

#include <cstdint>

#include "cuda/ptx/address.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/quantize/magnitudes.cuh"
#include "plan/layout.h"

namespace octavo::cuda {

/// The addresses from a view's first element to its last. All of them can be read.
struct Extent {
  std::uintptr_t begin;
  std::uintptr_t end;

  /// The extent of a non-empty view in which each matrix's last row lacks `unused_columns`.
  static Extent of(const View& view, std::int64_t unused_columns) {
    const auto [batches, rows, columns] = view.shape;
    const int bytes = element_bytes(view.dtype);
    const auto address = reinterpret_cast<std::uintptr_t>(view.data);
    Extent extent{address, address + bytes};
    for (const std::int64_t span :
         {(batches - 1) * view.strides.batch, (rows - 1) * view.strides.row,
          (columns - unused_columns - 1) * view.strides.column}) {
      (span < 0 ? extent.begin : extent.end) += span * bytes;
    }
    return extent;
  }
};

/// `Regular` rows are aligned, and made of whole chunks. The whole warp makes each call together.
template <typename T, int Count, bool Regular>
class RowRun {
 public:
  /// The chunks are `lanes` chunks apart, and the row ends `remaining` elements after the first.
  __device__ RowRun(int lanes, int remaining) : lanes_(lanes), remaining_(remaining) {}

  __device__ void prefetch(const T* from, std::int64_t stride) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (offset(i) < remaining_) ptx::prefetch_to_l2(from + offset(i) * stride);
    }
  }

  /// False if the row is strided, or if an aligned load would reach outside the tensor.
  __device__ bool can_load_aligned(const T* from, std::int64_t stride, Extent readable) const {
    const auto address = reinterpret_cast<std::uintptr_t>(from);
    const int early = elements_early(from);
    const int reach = min(remaining_, offset(Count)) + kChunkLength;
    const bool is_readable =
        remaining_ + early <= 0 || (address - early * sizeof(T) >= readable.begin &&
                                    address + reach * sizeof(T) <= readable.end);
    return __all_sync(kWholeWarp, stride == 1 && is_readable) != 0;
  }

  /// Loads the chunks. Elements outside the row are zero.
  __device__ void load(const T* from, bool starts_row, std::int64_t stride, bool aligned) {
    if constexpr (!Regular) {
      if (!aligned) return gather(from, stride);
      early_ = elements_early(from);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      // Only the first lane needs the chunk after the last, on behalf of the last lane.
      if (offset(i) >= remaining_ + early_ || (i == Count && !(leads() && early_ > 0))) continue;
      chunks_[i] = i < Count ? Chunk<T>::load_aligned(from - early_ + offset(i))
                             : Chunk<T>::load_head(from - early_ + offset(i));
    }
    if constexpr (!Regular) {
      if (starts_row) chunks_[0].drop_first(early_);
      if (offset(Count) + kChunkLength <= remaining_) return;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) chunks_[i].keep_first(remaining_ + early_ - offset(i));
    }
  }

  __device__ Chunk<T>& operator[](int chunk) { return chunks_[chunk]; }

  /// Stores the chunks without casting them.
  __device__ void store(T* to) const {
    static_assert(Regular);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (offset(i) < remaining_) chunks_[i].store_aligned(to + offset(i));
    }
  }

  __device__ std::uint32_t largest_magnitude() const {
    Magnitudes<T> magnitudes;
#pragma unroll
    for (const Chunk<T>& chunk : chunks_) magnitudes.raise(chunk);
    return magnitudes.largest_bits();
  }

  __device__ void turn_infinities_to_nan() {
#pragma unroll
    for (Chunk<T>& chunk : chunks_) chunk.turn_infinities_to_nan();
  }

  /// Casts the chunks, and writes the codes that lie less than `count` after `to`. Those past the
  /// end of the row are zero.
  template <Fp8 Out>
  __device__ void cast(float multiplier, Out* to, int count) const {
    const auto encode = [&](int i) {
      return Chunk<Out>::from([&](int column) { return chunks_[i % kHeld][column] * multiplier; });
    };
    const bool is_whole =
        offset(Count - 1) + kChunkLength <= remaining_ && Chunk<Out>::is_aligned(to);
    Chunk<Out> later = encode(0);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      Chunk<Out> codes = later;
      later = encode(i + 1);
      // The last lane's neighbour is the first lane, one chunk later.
      if constexpr (!Regular)
        codes = codes.shifted(from_next_lane(leads() ? later : codes), early_);
      if (is_whole) {
        codes.store_aligned(to + offset(i));
      } else if (offset(i) < count) {
        if constexpr (!Regular) codes.keep_first(remaining_ - offset(i));
        codes.store(to + offset(i), count - offset(i));
      }
    }
  }

 private:
  static constexpr int kHeld = Regular ? Count : Count + 1;

  __device__ static int elements_early(const T* from) {
    return static_cast<int>(reinterpret_cast<std::uintptr_t>(from) % kRowAlignmentBytes /
                            sizeof(T));
  }

  __device__ int offset(int chunk) const { return chunk * lanes_ * kChunkLength; }
  __device__ bool leads() const { return (ptx::lane() & (lanes_ - 1)) == 0; }

  __device__ void gather(const T* from, std::int64_t stride) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      chunks_[i] = Chunk<T>::gather(from + offset(i) * stride, stride, remaining_ - offset(i));
    }
  }

  template <Fp8 Out>
  __device__ uint4 from_next_lane(Chunk<Out> codes) const {
#pragma unroll
    for (std::uint32_t& word : codes.words)
      word = __shfl_sync(kWholeWarp, word, ptx::lane() + 1, lanes_);
    return codes.head();
  }

  Chunk<T> chunks_[kHeld];
  int lanes_;
  int remaining_;
  int early_ = 0;
};

}  // namespace octavo::cuda
