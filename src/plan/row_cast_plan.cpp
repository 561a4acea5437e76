#include "plan/row_cast_plan.h"

#include <algorithm>
#include <bit>

#include "plan/layout.h"
#include "plan/sparse_matrix.h"

namespace octavo {
namespace {

// Small blocks pack well, and few warps wait at their barrier.
constexpr int kUsualWarps = 4;
constexpr int kMostWarpsWithoutCluster = 16;

RowCastPlan spread(std::int64_t chunks, int chunks_per_thread, std::int64_t blocks) {
  const auto needed = static_cast<unsigned>(ceil_div(chunks, chunks_per_thread * blocks));
  const auto threads = static_cast<int>(needed <= kWarpThreads ? std::bit_ceil(needed)
                                                               : round_up(needed, kWarpThreads));
  const int rows = blocks > 1 ? 1 : std::max(1, kUsualWarps * kWarpThreads / threads);
  return {threads, chunks_per_thread, rows, blocks};
}

/// More bytes spread a thread's set-up thinner. Fewer keep a short row's stores in whole sectors,
/// and give a small tensor more threads.
int bytes_per_thread(Shape shape, DType dtype) {
  const std::int64_t row_bytes = shape.columns * element_bytes(dtype);
  if (row_bytes > 8192) return kMaxRowCastBytesPerThread;
  const bool is_small = shape.elements() * element_bytes(dtype) <= std::int64_t{1} << 20;
  return row_bytes <= 256 || is_small ? kMinRowCastBytesPerThread : 2 * kMinRowCastBytesPerThread;
}

RowCastPlan spread_bytes(std::int64_t columns, DType dtype, int thread_bytes, bool in_one_cluster) {
  const int chunks_per_thread = thread_bytes / (kChunkLength * element_bytes(dtype));
  const std::int64_t chunks = ceil_div(columns, kChunkLength);
  const std::int64_t warps = ceil_div(chunks, std::int64_t{chunks_per_thread} * kWarpThreads);
  if (warps <= kMostWarpsWithoutCluster) return spread(chunks, chunks_per_thread, 1);
  const std::int64_t block_warps =
      std::max<std::int64_t>(kUsualWarps, in_one_cluster ? ceil_div(warps, kMaxClusterBlocks) : 0);
  return spread(chunks, chunks_per_thread, ceil_div(warps, block_warps));
}

}  // namespace

RowCastPlan plan_row_cast(Shape shape, DType dtype, bool in_one_cluster) {
  return spread_bytes(shape.columns, dtype, bytes_per_thread(shape, dtype), in_one_cluster);
}

RowCastPlan plan_sparse_rows(Shape dense, DType dtype, bool in_one_cluster) {
  // Whole steps, for their metadata.
  return spread_bytes(round_up(dense.columns, kSparseStepLength), dtype,
                      std::max(bytes_per_thread(dense, dtype), 2 * kMinRowCastBytesPerThread),
                      in_one_cluster);
}

RowCastPlan plan_fused_rows(std::int64_t columns, DType dtype) {
  const int chunks_per_thread = kFusedBytesPerThread / (kChunkLength * element_bytes(dtype));
  const std::int64_t chunks = ceil_div(columns, kChunkLength);
  return spread(chunks, chunks_per_thread,
                ceil_div(chunks, std::int64_t{chunks_per_thread} * kMaxRowCastThreads));
}

RowCastPlan plan_norm_gradient(std::int64_t columns) {
  return spread(ceil_div(columns, kChunkLength), kNormGradientChunks, 1);
}

std::int64_t plan_norm_shares(Shape shape, int multiprocessors) {
  constexpr int kLeastRows = 4;
  const int at_once = kMaxRowCastThreads / plan_norm_gradient(shape.columns).threads_per_row;
  return std::min(ceil_div(shape.rows, kLeastRows), std::int64_t{multiprocessors} * at_once);
}

RowCastPlan plan_dequantize(std::int64_t columns, DType out, bool from_wire) {
  // Memory takes writes best when few are in flight, so a thread takes only as many pieces as pay
  // for its set-up. Eight lanes or more share a row, to fill a cache line.
  const int worthwhile = from_wire ? kMaxDequantizePieces : out == DType::float32 ? 3 : 2;
  const std::int64_t pieces = ceil_div(columns * element_bytes(out), kRowAlignmentBytes);
  const auto most = static_cast<int>(std::clamp<std::int64_t>(pieces / 8, 1, worthwhile));
  const std::int64_t blocks = ceil_div(pieces, std::int64_t{most} * kUsualWarps * kWarpThreads);
  RowCastPlan plan = spread(pieces, most, blocks);
  plan.chunks_per_thread = static_cast<int>(ceil_div(pieces, plan.threads_per_row * blocks));
  return plan;
}

}  // namespace octavo
