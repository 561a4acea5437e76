// Brings data of any strides to and from the contiguous runs that the kernels take.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cpu/kernels/kernels.h"
#include "octavo/view.h"
#include "plan/layout.h"

namespace octavo::cpu {

inline constexpr int kCacheLineBytes = 64;

/// This many float32 values stay in the L1 cache from one kernel to the next.
inline constexpr int kRunLength = 4096;

/// How many rows ahead a loop over a tile prefetches.
inline constexpr int kPrefetchRows = 8;

/// Prefetches a row, if the matrix has it and it is contiguous. The hardware prefetcher predicts
/// neither the short rows of a tile, nor reads that pause while a run is converted.
///
/// Always inlined, because GCC takes a call that only prefetches to have no effect, and drops it.
[[gnu::always_inline]] inline void prefetch_row(const View& matrix, std::int64_t row) {
  if (row >= matrix.shape.rows || !is_row_major(matrix)) return;
  const int size = element_bytes(matrix.dtype);
  const auto* start = static_cast<const std::byte*>(matrix.data) + row * matrix.strides.row * size;
  for (std::int64_t byte = 0; byte < matrix.shape.columns * size; byte += kCacheLineBytes) {
    __builtin_prefetch(start + byte);
  }
}

/// Converts a row of a matrix, of any dtype, to float32.
void load_row(const Kernels& kernels, const View& matrix, std::int64_t row, float* values);

/// Rounds `values` into a row of a matrix of float32, float16 or bfloat16.
void store_row(const Kernels& kernels, const float* values, const View& matrix, std::int64_t row);

/// Copies a matrix of FP8 codes that fits the cache. `to` is row-major, or else column-major.
void move_codes(const Kernels& kernels, const View& from, const View& to);

}  // namespace octavo::cpu
