#include "plan/row_cast_plan.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "plan/layout.h"

namespace octavo {
namespace {

constexpr int kWarpThreads = 32;

int knob(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

RowCastPlan spread(std::int64_t chunks, int chunks_per_thread, std::int64_t blocks) {
  const auto needed = static_cast<unsigned>(ceil_div(chunks, chunks_per_thread * blocks));
  const auto threads = static_cast<int>(needed <= kWarpThreads ? std::bit_ceil(needed)
                                                               : round_up(needed, kWarpThreads));
  return {threads, chunks_per_thread, blocks > 1 ? 1 : std::max(1, knob("MT", 128) / threads),
          blocks};
}

}  // namespace

RowCastPlan plan_row_cast(Shape shape, DType dtype, bool in_one_cluster) {
  const int bytes = element_bytes(dtype);
  const std::int64_t row_bytes = shape.columns * bytes;
  int bytes_per_thread = row_bytes > 8192 ? 128 : 64;
  if (row_bytes <= 256 || (shape.elements() * bytes <= 1 << 20 && row_bytes <= 8192)) bytes_per_thread = 32;
  const int chunks_per_thread = knob("BT", bytes_per_thread) / (kChunkLength * bytes);
  const std::int64_t chunks = ceil_div(shape.columns, kChunkLength);
  const std::int64_t warps = ceil_div(chunks, std::int64_t{chunks_per_thread} * kWarpThreads);
  std::int64_t blocks = warps <= 16 ? 1 : ceil_div(warps, knob("UT", 8));
  if (in_one_cluster && blocks > kMaxClusterBlocks) blocks = ceil_div(warps, ceil_div(warps, kMaxClusterBlocks));
  return spread(chunks, chunks_per_thread, blocks);
}

RowCastPlan plan_dequantize(std::int64_t row_pieces) {
  const auto most = static_cast<int>(std::clamp<std::int64_t>(row_pieces / 8, 1, knob("BT", kMaxDequantizePieces)));
  const RowCastPlan plan = spread(row_pieces, most, ceil_div(row_pieces, most * knob("UT", 128)));
  return spread(row_pieces, static_cast<int>(ceil_div(row_pieces, plan.threads_per_row * plan.blocks_per_row)), plan.blocks_per_row);
}

}  // namespace octavo
