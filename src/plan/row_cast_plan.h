#pragma once

#include <cstdint>
#include <optional>

#include "plan/cast_jobs.h"

namespace octavo {

/// The neighbouring elements of a row that a GPU thread loads, converts and stores as one.
inline constexpr int kChunkLength = 8;
inline constexpr int kMaxRowCastThreads = 1024;
/// What a thread can keep in registers when a block has that many threads.
inline constexpr int kMaxRowCastBytesPerThread = 128;

/// Nothing if a row is too long for one block to keep between its amax and its cast.
std::optional<RowCastPlan> plan_row_cast(std::int64_t columns, DType dtype);

}  // namespace octavo
