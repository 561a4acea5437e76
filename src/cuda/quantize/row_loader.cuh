// Brings a thread's chunks of a row into registers, with 16-byte loads wherever the row starts.
#pragma once

#include <cstdint>

#include "cuda/ptx/warp.cuh"
#include "cuda/quantize/chunk.cuh"
#include "plan/layout.h"

namespace octavo::cuda {

/// The addresses between a view's first and last element. All of them can be read.
struct Extent {
  std::uintptr_t begin;
  std::uintptr_t end;
};

/// A thread's chunks start at `from`, `lanes` chunks apart. The row ends `remaining` elements on.
template <typename T>
struct RowRun {
  const T* from;
  int remaining;
  int lanes;

  __device__ int offset(int chunk) const { return chunk * lanes * kChunkLength; }

  /// For aligned rows of whole chunks.
  template <int Count>
  __device__ void load_aligned(Chunk<T> (&chunks)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (offset(i) < remaining) chunks[i] = Chunk<T>::load_aligned(from + offset(i));
    }
  }

  /// For any rows. The whole warp calls this.
  template <int Count>
  __device__ void load(Chunk<T> (&chunks)[Count], std::int64_t stride, Extent readable) const {
    const auto address = reinterpret_cast<std::uintptr_t>(from);
    const int bytes = static_cast<int>(address % kRowAlignmentBytes);
    const int early = bytes / int{sizeof(T)};
    const int reach = min(remaining, offset(Count)) + kChunkLength;
    const bool is_readable =
        remaining + early <= 0 ||
        (address - bytes >= readable.begin && address + reach * sizeof(T) <= readable.end);
    if (__all_sync(kWholeWarp, stride == 1 && is_readable))
      return load_shifted(chunks, bytes, early);
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      chunks[i] = Chunk<T>::gather(from + offset(i) * stride, stride, remaining - offset(i));
    }
  }

 private:
  /// Each lane loads from the aligned address below its chunk, and gets the rest from the next
  /// lane.
  template <int Count>
  __device__ void load_shifted(Chunk<T> (&chunks)[Count], int bytes, int early) const {
    const bool leads = (ptx::lane() & (lanes - 1)) == 0;
    const RowRun aligned{from - early, remaining + early, lanes};
    aligned.load_aligned(chunks);
    uint4 beyond{};
    if (leads && offset(Count) < aligned.remaining && early > 0) {
      beyond = *reinterpret_cast<const uint4*>(aligned.from + offset(Count));
    }
    const auto from_next_lane = [&](std::uint32_t word) {
      return __shfl_sync(kWholeWarp, word, ptx::lane() + 1, lanes);
    };
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      // The last lane's neighbour is the first lane, one chunk later.
      const uint4 later = i + 1 < Count ? chunks[(i + 1) % Count].head() : beyond;
      const uint4 own = leads ? later : chunks[i].head();
      chunks[i] = chunks[i].shifted({from_next_lane(own.x), from_next_lane(own.y),
                                     from_next_lane(own.z), from_next_lane(own.w)},
                                    bytes);
      chunks[i].keep_first(remaining - offset(i));
    }
  }
};

/// For a view that isn't empty, and whose last rows lack `unused_columns`.
inline Extent extent_of(const View& view, std::int64_t unused_columns) {
  const auto [batches, rows, columns] = view.shape;
  const std::int64_t spans[] = {(batches - 1) * view.strides.batch, (rows - 1) * view.strides.row,
                                (columns - unused_columns - 1) * view.strides.column};
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  Extent extent{address, address + element_bytes(view.dtype)};
  for (const std::int64_t span : spans)
    (span < 0 ? extent.begin : extent.end) += span * element_bytes(view.dtype);
  return extent;
}

}  // namespace octavo::cuda
