// FBGEMM's FP8 row formats, for tensors on their way between devices.
//
//   plain    C codes, zeros up to a multiple of 4, a float32 multiplier, 4 zero bytes
//   padded   ceil(C / row_dim) buckets, each of row_dim codes, a float32 multiplier, an int32 tag
//
// Finite input gives FBGEMM's bytes. A NaN or an infinity makes its row or bucket decode to NaN.
// The CPU and the GPU give the same bits, and no payload's content can lead outside a buffer.
#pragma once

#include <cstdint>

#include "octavo/context.h"
#include "octavo/view.h"

namespace octavo::codec {

/// Forward codes have 4 exponent bits, and backward ones 5. A payload doesn't say which it holds.
enum class Direction : std::uint8_t { forward, backward };

/// Rows of contiguous bytes. They hold 32-bit words, so each must start at a multiple of 4.
struct Payload {
  void* data = nullptr;
  std::int64_t rows = 0;
  std::int64_t width = 0;       ///< in bytes
  std::int64_t row_stride = 0;  ///< in bytes
};

/// The width of the payload for rows of `columns` values.
constexpr std::int64_t encoded_width(std::int64_t columns) { return (columns + 3) / 4 * 4 + 8; }

/// The padded payload's width for rows of `columns` values. `row_dim` is a positive multiple of 4.
constexpr std::int64_t padded_width(std::int64_t columns, std::int64_t row_dim) {
  return (columns + row_dim - 1) / row_dim * (row_dim + 8);
}

/// `x` is one matrix, with any strides. As in FBGEMM, the multiplier of a row of tiny values
/// depends on whether there are more than 20 rows.
void encode(const View& x, const Payload& payload, Direction direction, const Context& context);

/// `out` is a row-major matrix whose `encoded_width` is the payload's. The payload doesn't record
/// how many of its last codes are padding, so `out` may take them or leave them.
void decode(const Payload& payload, const View& out, Direction direction, const Context& context);

/// `x` is one matrix, with any strides. Each `row_dim` of its columns get their own multiplier.
void encode_padded(const View& x, const Payload& payload, Direction direction, std::int64_t row_dim,
                   const Context& context);

/// Each bucket yields as many values as its own tag says, so payloads may have been joined side by
/// side. `out` is a row-major matrix of any width: values past it are dropped, and columns past a
/// row's last value keep what they held. Fill `out` first unless the tags can be trusted.
void decode_padded(const Payload& payload, const View& out, Direction direction,
                   std::int64_t row_dim, const Context& context);

}  // namespace octavo::codec
