#include "plan/row_cast_plan.h"

#include <algorithm>
#include <bit>

#include "plan/layout.h"
#include "plan/sparse_matrix.h"

namespace octavo {
namespace {

// Small blocks fill a multiprocessor well, and have few warps to wait for at a barrier.
constexpr int kUsualWarps = 4;
constexpr int kMaxWarpsWithoutCluster = 16;

RowCastPlan spread(std::int64_t chunks, int chunks_per_thread, std::int64_t blocks) {
  const auto needed = static_cast<unsigned>(ceil_div(chunks, chunks_per_thread * blocks));
  const auto threads = static_cast<int>(needed <= kWarpThreads ? std::bit_ceil(needed)
                                                               : round_up(needed, kWarpThreads));
  const int rows = blocks > 1 ? 1 : std::max(1, kUsualWarps * kWarpThreads / threads);
  return {threads, chunks_per_thread, rows, blocks};
}

/// How many bytes of a row each thread holds. More amortize its set-up. Fewer keep a short row's
/// stores in whole sectors, and give a small tensor more threads.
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
  if (warps <= kMaxWarpsWithoutCluster) return spread(chunks, chunks_per_thread, 1);
  const std::int64_t block_warps =
      std::max<std::int64_t>(kUsualWarps, in_one_cluster ? ceil_div(warps, kMaxClusterBlocks) : 0);
  return spread(chunks, chunks_per_thread, ceil_div(warps, block_warps));
}

}  // namespace

RowCastPlan plan_row_cast(Shape shape, DType dtype, bool in_one_cluster) {
  return spread_bytes(shape.columns, dtype, bytes_per_thread(shape, dtype), in_one_cluster);
}

RowCastPlan plan_sparse_rows(Shape dense, DType dtype, bool in_one_cluster) {
  // Round up to whole steps, since metadata is written for all of a step.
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

RowCastPlan plan_norm_gradient(std::int64_t columns, bool is_basic) {
  return spread(ceil_div(columns, kChunkLength), norm_gradient_chunks(is_basic), 1);
}

std::int64_t plan_norm_shares(Shape shape, bool is_basic, int multiprocessors) {
  constexpr int kMinRows = 4;
  const int at_once = max_norm_gradient_threads(is_basic) /
                      plan_norm_gradient(shape.columns, is_basic).threads_per_row;
  return std::min(ceil_div(shape.rows, kMinRows), std::int64_t{multiprocessors} * at_once);
}

RowCastPlan plan_dequantize(std::int64_t columns, DType out, bool from_wire) {
  // Memory takes writes best when few are in flight, so a thread takes only enough pieces to
  // amortize its set-up. Eight lanes or more share a row, to fill a cache line.
  const int worthwhile = from_wire ? kMaxDequantizePieces : out == DType::float32 ? 3 : 2;
  const std::int64_t pieces = ceil_div(columns * element_bytes(out), kRowAlignmentBytes);
  const auto max_pieces = static_cast<int>(std::clamp<std::int64_t>(pieces / 8, 1, worthwhile));
  const std::int64_t blocks =
      ceil_div(pieces, std::int64_t{max_pieces} * kUsualWarps * kWarpThreads);
  RowCastPlan plan = spread(pieces, max_pieces, blocks);
  plan.chunks_per_thread = static_cast<int>(ceil_div(pieces, plan.threads_per_row * blocks));
  return plan;
}

}  // namespace octavo
