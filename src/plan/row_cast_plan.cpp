#include "plan/row_cast_plan.h"

#include <algorithm>
#include <bit>

#include "plan/layout.h"

namespace octavo {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kUsualBlockThreads = 128;
// Enough loads in flight to cover memory's latency, in few enough registers to fill a
// multiprocessor with threads.
constexpr int kUsualBytesPerThread = 64;

}  // namespace

std::optional<RowCastPlan> plan_row_cast(std::int64_t columns, DType dtype) {
  const int chunk_bytes = kChunkLength * element_bytes(dtype);
  const std::int64_t chunks = ceil_div(columns, kChunkLength);
  for (const int bytes_per_thread : {kUsualBytesPerThread, kMaxRowCastBytesPerThread}) {
    const int chunks_per_thread = bytes_per_thread / chunk_bytes;
    if (chunks > std::int64_t{chunks_per_thread} * kMaxRowCastThreads) continue;
    const auto needed = static_cast<unsigned>(ceil_div(chunks, chunks_per_thread));
    const auto threads = static_cast<int>(needed <= kWarpThreads ? std::bit_ceil(needed)
                                                                 : round_up(needed, kWarpThreads));
    return RowCastPlan{threads, chunks_per_thread, std::max(1, kUsualBlockThreads / threads)};
  }
  return std::nullopt;
}

}  // namespace octavo
