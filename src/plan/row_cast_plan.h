#pragma once

#include <cstdint>

#include "plan/cast_jobs.h"

namespace octavo {

/// The neighbouring elements of a row that a GPU thread loads, converts and stores as one.
inline constexpr int kChunkLength = 8;
/// The sparse row casts read this many values at a time, and keep a chunk of them.
inline constexpr int kPieceLength = 2 * kChunkLength;
inline constexpr int kMaxRowCastThreads = 1024;
/// What a thread can keep in registers when a block has that many threads.
inline constexpr int kMaxRowCastBytesPerThread = 128;
inline constexpr int kMinRowCastBytesPerThread = kMaxRowCastBytesPerThread / 4;
inline constexpr int kFusedBytesPerThread = kMaxRowCastBytesPerThread / 2;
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

/// For a FusedRowJob. A thread holds kFusedBytesPerThread of each input, and a row lies in one
/// block if it can.
RowCastPlan plan_fused_rows(std::int64_t columns, DType dtype);

/// For the row jobs of plan/sparse_jobs.h, whose threads take chunks in pairs.
RowCastPlan plan_sparse_rows(Shape dense, DType dtype, bool in_one_cluster);

inline constexpr int kNormGradientChunks = 2;

/// For a NormGradientJob. A row lies in one block.
RowCastPlan plan_norm_gradient(std::int64_t columns);
/// As many of its shares as fill the GPU once, unless they would then have only a few rows each.
std::int64_t plan_norm_shares(Shape shape, int multiprocessors);

/// A thread of the dequantizer writes up to this many pieces of 16 bytes.
inline constexpr int kMaxDequantizePieces = 4;

/// The same spread of rows over threads, with pieces in place of chunks.
RowCastPlan plan_dequantize(std::int64_t columns, DType out, bool from_wire);

}  // namespace octavo
