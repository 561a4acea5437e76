// A thread's features of one head, as plan/rotary_plan.h deals them out, through a run of tokens.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/ptx/address.cuh"
#include "cuda/quantize/chunk.cuh"
#include "cuda/runtime/launch.h"
#include "numerics/rotation.h"
#include "plan/rotary_jobs.h"

namespace octavo::cuda {

/// A lane's two pieces in float32. What a piece lacks of a whole chunk is zero.
using Fragment = std::array<float, kLaneFeatures>;

template <typename T>
using Chunks = std::array<Chunk<T>, kLanePieces>;

template <typename T>
__device__ Fragment to_floats(const Chunks<T>& chunks) {
  Fragment values;
#pragma unroll
  for (int i = 0; i < kLaneFeatures; ++i) values[i] = chunks[i / kChunkLength][i % kChunkLength];
  return values;
}

inline Grid grid_of(const RotaryPlan& plan) {
  return {.blocks = plan.blocks(), .threads = dim3(plan.team_threads, plan.teams_per_block)};
}

/// Calls `function<Access>()`.
template <typename Function>
void visit_access(RotaryAccess access, const Function& function) {
  using enum RotaryAccess;
  if (access == bfloat16_chunks) return function.template operator()<bfloat16_chunks>();
  if (access == chunks) return function.template operator()<chunks>();
  function.template operator()<elements>();
}

/// Walks down the rows of a view among the kernel's parameters.
template <RotaryAccess Access>
class RowCursor {
 public:
  /// `offset` is in elements.
  __device__ RowCursor(const View& view, int batch, int row, std::int64_t offset = 0)
      : view_(view),
        row_(static_cast<std::byte*>(view.data) +
             bytes(batch * view.strides.batch + row * view.strides.row + offset)) {}

  __device__ const View& view() const { return view_; }

  template <typename T>
  __device__ T* start() const {
    return reinterpret_cast<T*>(row_);
  }

  __device__ void advance() { row_ += bytes(view_.strides.row); }

  __device__ void prefetch(int rows_ahead, int column) const {
    const std::int64_t stride = Access == RotaryAccess::bfloat16_chunks ? 1 : view_.strides.column;
    ptx::prefetch_to_l2(row_ + rows_ahead * bytes(view_.strides.row) + bytes(column * stride));
  }

 private:
  __device__ std::int64_t bytes(std::int64_t elements) const {
    return elements *
           (Access != RotaryAccess::bfloat16_chunks && view_.dtype == DType::float32 ? 4 : 2);
  }

  const View& view_;
  std::byte* row_;
};

template <RotaryAccess Access>
class HeadLane {
 public:
  static constexpr bool kIsBFloat16 = Access == RotaryAccess::bfloat16_chunks;
  using Cursor = RowCursor<Access>;
  /// What a load gives. Values in bfloat16 stay packed, so that no load waits for another. Other
  /// dtypes are found by a branch at each access, which a whole block takes alike.
  using Held = std::conditional_t<kIsBFloat16, BFloat16, float>;

  /// Each feature's entries in the tables.
  struct Angles {
    Chunks<Held> cos;
    Chunks<Held> sin;
  };

  __device__ HeadLane(const RotaryPlan& plan, const RotaryTables& tables)
      : layout_(plan.layout),
        lane_(plan.lane(blockIdx.x, threadIdx.x)),
        entries_{layout_.table_piece(lane_, 0), layout_.table_piece(lane_, 1)},
        team_(plan.team(blockIdx.x, threadIdx.y)),
        head_(team_.first_head + plan.head_in_team(threadIdx.x)),
        prefetched_column_(
            min(static_cast<int>(plan.lanes_per_head.remainder(threadIdx.x)) * kLaneFeatures,
                layout_.size - 1)),
        tokens_left_(lane_.pieces[0].count > 0 ? team_.tokens : 0),
        cos_(tables.cos, team_.batch, team_.first_token),
        sin_(tables.sin, team_.batch, team_.first_token) {}

  __device__ const Team& team() const { return team_; }
  __device__ int head() const { return head_; }
  /// An idle lane loads zeros and stores nothing, but still takes part in its team's sums.
  __device__ bool is_active() const { return tokens_left_ > 0; }

  __device__ Cursor cursor(const HeadsView& view) const {
    return {view.first, team_.batch, team_.first_token, head_ * view.head_stride};
  }
  /// For a norm's weight or bias.
  __device__ Cursor cursor(const View& by_head) const { return {by_head, 0, head_}; }

  /// The feature at an index of a Fragment, or -1 if there is none.
  __device__ int feature(int index) const {
    const HeadPiece piece = index < kChunkLength ? lane_.pieces[0] : lane_.pieces[1];
    return index % kChunkLength < piece.count ? piece.begin + index % kChunkLength : -1;
  }

  __device__ bool has_feature(int index) const {
    return lane_.pieces[index / kChunkLength].count >
           (Access == RotaryAccess::elements ? index % kChunkLength : 0);
  }

  template <typename... Cursors>
  __device__ void next_token(Cursors&... cursors) {
    --tokens_left_;
    cos_.advance();
    sin_.advance();
    (cursors.advance(), ...);
  }

  /// Brings the tables and these rows into L2, for the token that is `ahead` of the current one.
  template <typename... Cursors>
  __device__ void prefetch(int ahead, const Cursors&... cursors) const {
    if (tokens_left_ <= ahead) return;
    (cursors.prefetch(ahead, prefetched_column_), ...);
    if (!lane_.rotates) return;
    const int entry = prefetched_column_ >> (layout_.half_tables ? 1 : 0);
    cos_.prefetch(ahead, entry);
    sin_.prefetch(ahead, entry);
  }

  __device__ Chunks<Held> load(const Cursor& row) const {
    return visit_dtype_of(row, [&]<typename T>(T) {
      return hold<T>({load<T>(row, lane_.pieces[0]), load<T>(row, lane_.pieces[1])});
    });
  }

  __device__ Angles load_angles() const {
    return visit_dtype_of(cos_, [&]<typename T>(T) {
      const Chunks<T> cos{load_entries<T>(cos_, 0), load_entries<T>(cos_, 1)};
      const Chunks<T> sin{load_entries<T>(sin_, 0), load_entries<T>(sin_, 1)};
      return Angles{hold<T>(cos), hold<T>(sin)};
    });
  }

  __device__ void rotate(Fragment& values, const Angles& angles, bool is_transposed) const {
    if (!lane_.rotates) return;
    const Fragment cos = to_floats(angles.cos);
    const Fragment sin = to_floats(angles.sin);
    const auto rotate_at = [&](int first, int second) {
      rotate_pair(values[first], values[second], {cos[first], sin[first]},
                  {cos[second], sin[second]}, is_transposed);
    };
    if (layout_.pairs) {
#pragma unroll
      for (int i = 0; i < kLaneFeatures; i += 2) rotate_at(i, i + 1);
    } else {
#pragma unroll
      for (int i = 0; i < kChunkLength; ++i) rotate_at(i, kChunkLength + i);
    }
  }

  __device__ void store(const Fragment& values, const Cursor& row) const {
    visit_dtype_of(row, [&]<typename T>(T) {
#pragma unroll
      for (int index = 0; index < kLanePieces; ++index) {
        const HeadPiece piece = lane_.pieces[index];
        if (!is_active() || piece.count == 0) continue;
        const auto chunk = Chunk<T>::from([&](int i) { return values[index * kChunkLength + i]; });
        T* const to = row.template start<T>() + piece.begin;
        if constexpr (Access == RotaryAccess::elements) {
          chunk.store(to, piece.count);
        } else {
          chunk.store_aligned(to);
        }
      }
    });
  }

 private:
  template <typename Function>
  __device__ static auto visit_dtype_of(const Cursor& row, const Function& function) {
    if constexpr (kIsBFloat16) {
      return function(BFloat16{});
    } else {
      return visit_float(row.view().dtype, function);
    }
  }

  template <typename T>
  __device__ static Chunks<Held> hold(const Chunks<T>& chunks) {
    if constexpr (std::is_same_v<T, Held>) {
      return chunks;
    } else {
      return {Chunk<Held>::from([&](int i) { return chunks[0][i]; }),
              Chunk<Held>::from([&](int i) { return chunks[1][i]; })};
    }
  }

  template <typename T>
  __device__ Chunk<T> load(const Cursor& row, HeadPiece piece) const {
    if (!is_active() || piece.count == 0) return {};
    const T* const start = row.template start<T>();
    if constexpr (Access == RotaryAccess::elements) {
      const std::int64_t stride = row.view().strides.column;
      return load_unaligned<T>(start + piece.begin * stride, stride, piece.count, false);
    } else {
      return Chunk<T>::load_aligned(start + piece.begin);
    }
  }

  template <typename T>
  __device__ Chunk<T> load_entries(const Cursor& table, int index) const {
    const HeadPiece entries = entries_[index];
    if (kIsBFloat16 || !layout_.gathers_tables()) return load<T>(table, entries);
    const std::int64_t stride = table.view().strides.column;
    const auto shared = Chunk<T>::gather(table.template start<T>() + entries.begin * stride, stride,
                                         is_active() ? min(entries.count, kChunkLength / 2) : 0);
    return Chunk<T>::from([&](int i) { return shared[i / 2]; });
  }

  const HeadLayout& layout_;
  LanePieces lane_;
  std::array<HeadPiece, kLanePieces> entries_;  ///< of the tables
  Team team_;
  int head_;
  int prefetched_column_;  ///< a head's lanes cover 16-bit rows with a sector each
  int tokens_left_;
  Cursor cos_;
  Cursor sin_;
};

}  // namespace octavo::cuda
