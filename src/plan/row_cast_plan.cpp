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
  const int chunk_bytes = kChunkLength * element_bytes(dtype);
  const std::int64_t chunks = ceil_div(shape.columns, kChunkLength);
  const std::int64_t usual_threads = knob("UT", 512);
  int chunks_per_thread = knob("BT", 64) / chunk_bytes;
  const std::int64_t most_blocks = in_one_cluster ? kMaxClusterBlocks : chunks;
  while (chunks > most_blocks * usual_threads * chunks_per_thread &&
         chunks_per_thread * chunk_bytes < 128)
    chunks_per_thread *= 2;
  return spread(chunks, chunks_per_thread,
                std::min(most_blocks, ceil_div(chunks, usual_threads * chunks_per_thread)));
}

RowCastPlan plan_dequantize(std::int64_t row_pieces) {
  return spread(row_pieces, kDequantizePieces,
                ceil_div(row_pieces, kDequantizePieces * knob("UT", 256)));
}

}  // namespace octavo
