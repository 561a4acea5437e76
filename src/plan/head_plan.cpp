#include "plan/head_plan.h"

#include <algorithm>

#include "octavo/quantized.h"
#include "plan/layout.h"

namespace octavo {

HeadPlan plan_head(std::int64_t tokens, std::int64_t features, std::int64_t vocabulary) {
  const std::int64_t tiles = std::max<std::int64_t>(1, ceil_div(tokens, kTileLength));
  const std::int64_t longest = std::min(kChunkLogits / vocabulary, max_single_span(features));
  const std::int64_t chunks = ceil_div(tiles, std::max<std::int64_t>(1, longest / kTileLength));
  // Chunks of even length, so that the last one isn't left to a few multiprocessors.
  const std::int64_t chunk = ceil_div(tiles, chunks) * kTileLength;
  const bool is_one_span = tokens <= max_single_span(features);
  return {chunk, round_up(is_one_span ? tiles * kTileLength : kMinSpanTokens, chunk)};
}

}  // namespace octavo
