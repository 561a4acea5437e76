// FBGEMM's FP8 row formats, one element at a time. It shares no arithmetic with the library.
#pragma once

#include <cstdint>

#include "harness/array.h"
#include "octavo/codec.h"

namespace octavo::test::wire {

/// A payload is an Array of any one-byte dtype.
inline constexpr DType kByte = DType::e4m3;

inline codec::Payload payload_of(const View& bytes) {
  return {bytes.data, bytes.shape.rows, bytes.shape.columns, bytes.strides.row};
}

/// The little-endian word that starts at `first`.
std::uint32_t word_at(const Array& payload, Index first);
void set_word(Array& payload, Index first, std::uint32_t word);

Array encode(const Array& x, codec::Direction direction);
Array encode_padded(const Array& x, codec::Direction direction, std::int64_t row_dim);

/// These return `out` with the decoded values written into it.
Array decode(const Array& payload, Array out, codec::Direction direction);
Array decode_padded(const Array& payload, Array out, codec::Direction direction,
                    std::int64_t row_dim);

}  // namespace octavo::test::wire
