#pragma once

#include <cstdint>

#include "plan/cast_jobs.h"

namespace octavo {

/// The neighbouring elements of a row that a GPU thread loads, converts and stores together.
inline constexpr int kChunkLength = 8;
/// The sparse row casts read this many values at a time, and keep half of them: one chunk.
inline constexpr int kPieceLength = 2 * kChunkLength;
inline constexpr int kMaxRowCastThreads = 1024;
/// What a thread can keep in registers in a block of kMaxRowCastThreads.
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
inline constexpr std::int64_t kMaxColumnsWithoutWorkspace = 8192;
static_assert(fits_in_cluster(kMaxColumnsWithoutWorkspace, DType::float32));

/// Plans a RowCastJob. With `in_one_cluster`, a row must fit in one cluster. Threads hold 32, 64
/// or, if the row fills whole warps, 128 bytes.
RowCastPlan plan_row_cast(Shape shape, DType dtype, bool in_one_cluster);

/// Plans a FusedRowJob or a NormJob. A thread holds kFusedBytesPerThread of each input, and a row
/// stays in one block if it fits.
RowCastPlan plan_fused_rows(std::int64_t columns, DType dtype);

/// Plans the row jobs of plan/sparse_jobs.h, whose threads take chunks in pairs.
RowCastPlan plan_sparse_rows(Shape dense, DType dtype, bool in_one_cluster);

/// The chunks of a row that a thread of a NormGradientJob takes. Unless the job is basic, a thread
/// also sums the bias's gradient. That takes twice the registers, so there are half as many
/// threads.
constexpr int norm_gradient_chunks(bool is_basic) { return is_basic ? 2 : 4; }
constexpr int max_norm_gradient_threads(bool is_basic) {
  return is_basic ? kMaxRowCastThreads : kMaxRowCastThreads / 2;
}

/// Plans a NormGradientJob. A row stays in one block.
RowCastPlan plan_norm_gradient(std::int64_t columns, bool is_basic);
/// The number of partial sums in a NormGradientJob: enough to fill the GPU once, unless each would
/// then get only a few rows.
std::int64_t plan_norm_shares(Shape shape, bool is_basic, int multiprocessors);

/// A thread of the dequantizer writes up to this many pieces of 16 bytes.
inline constexpr int kMaxDequantizePieces = 4;

/// Plans a DequantizeJob. The plan counts 16-byte pieces in place of chunks.
RowCastPlan plan_dequantize(std::int64_t columns, DType out, bool from_wire);

}  // namespace octavo
