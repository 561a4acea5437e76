// How many tokens of a head are worked on at a time.
#pragma once

#include <cstdint>

namespace octavo {

/// Logits exist for one *chunk* of tokens at a time. Their transposed gradient takes a byte each,
/// and is kept for a *span* of chunks, so that dW is updated less often.
struct HeadPlan {
  std::int64_t chunk_tokens = 0;  ///< a multiple of 128
  std::int64_t span_tokens = 0;   ///< a multiple of `chunk_tokens`
};

/// Half a GiB of logits. With a vocabulary of 131,072 that is 2048 tokens, for which a product
/// with the weight takes several times as long as reading it.
inline constexpr std::int64_t kChunkLogits = std::int64_t{1} << 28;

/// Each span reads and writes the float32 sum of dW. From this length on, its product hides that.
inline constexpr std::int64_t kMinSpanTokens = 3072;

/// Up to this many tokens, one span for them all takes less memory than a sum in float32 would.
constexpr std::int64_t max_single_span(std::int64_t features) {
  return 2 * features + kMinSpanTokens;
}

HeadPlan plan_head(std::int64_t tokens, std::int64_t features, std::int64_t vocabulary);

}  // namespace octavo
