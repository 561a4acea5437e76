#pragma once

#include <cstdint>

#include "plan/cast_jobs.h"

namespace octavo {

/// The neighbouring elements of a row that a GPU thread loads, converts and stores as one.
inline constexpr int kChunkLength = 8;
inline constexpr int kMaxRowCastThreads = 1024;
/// What a thread can keep in registers when a block has that many threads.
inline constexpr int kMaxRowCastBytesPerThread = 128;
inline constexpr int kMinRowCastBytesPerThread = kMaxRowCastBytesPerThread / 4;
inline constexpr int kMaxClusterBlocks = 8;

/// Whether a cluster can keep a row in its registers between its amax and its cast.
constexpr bool fits_in_cluster(std::int64_t columns, DType dtype) {
  return columns * element_bytes(dtype) <=
         std::int64_t{kMaxClusterBlocks} * kMaxRowCastThreads * kMaxRowCastBytesPerThread;
}

/// In any dtype, a cast by rows of up to this many values needs no workspace.
inline constexpr std::int64_t kMostColumnsWithoutWorkspace = 8192;
static_assert(fits_in_cluster(kMostColumnsWithoutWorkspace, DType::float32));

/// With `in_one_cluster`, the rows must fit in one. Threads hold 32, 64 or, if the row fills whole
/// warps, 128 bytes.
RowCastPlan plan_row_cast(Shape shape, DType dtype, bool in_one_cluster);

/// A thread of the dequantizer writes up to this many pieces of 16 bytes.
inline constexpr int kMaxDequantizePieces = 4;

/// The same spread of rows over threads, with pieces in place of chunks.
RowCastPlan plan_dequantize(std::int64_t columns, DType out, bool from_wire);

}  // namespace octavo
