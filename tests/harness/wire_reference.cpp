#include "harness/wire_reference.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace octavo::test::wire {
namespace {

using codec::Direction;

constexpr float kEpsilon = 1e-20F;
constexpr std::uint32_t kNanMultiplier = 0x7FFFFFFF;
constexpr std::uint32_t kNanCode = 0x7F;
constexpr std::uint32_t kSign = 0x80;

struct Format {
  int mantissa_bits;
  int bias;
  float largest;

  static Format of(Direction direction) {
    return direction == Direction::forward ? Format{3, 15, 0.9375F} : Format{2, 31, 0.875F};
  }

  /// Codes count the steps of each binade, and the subnormals share the first binade's step.
  std::uint32_t code(float number) const {
    const float magnitude = std::min(std::abs(number), largest);
    const int exponent = std::max(std::ilogb(magnitude), 1 - bias);
    const auto steps = std::lrint(std::ldexp(magnitude, mantissa_bits - exponent));
    return (std::signbit(number) ? kSign : 0) | (((exponent + bias - 1) << mantissa_bits) + steps);
  }

  float number(std::uint32_t code) const {
    const int field = static_cast<int>((code & ~kSign) >> mantissa_bits);
    const std::uint32_t one = 1U << mantissa_bits;
    const auto steps = static_cast<float>(code % one + (field > 0 ? one : 0));
    const float magnitude = std::ldexp(steps, std::max(field, 1) - bias - mantissa_bits);
    return (code & kSign) != 0 ? -magnitude : magnitude;
  }
};

/// Where a bucket lies in the payload, and where its values lie in the same row of the tensor.
struct Bucket {
  std::int64_t row;
  std::int64_t first_byte;
  std::int64_t codes;
  std::int64_t first_column;
  std::int64_t values;

  Index value(std::int64_t i) const { return {0, row, first_column + i}; }
  Index code(std::int64_t i) const { return {0, row, first_byte + i}; }
  Index multiplier() const { return code(codes); }
  Index tag() const { return code(codes + 4); }
};

void encode_bucket(const Array& x, const Bucket& bucket, Format format, float min_amax,
                   Array& payload) {
  float amax = min_amax;
  bool finite = true;
  for (std::int64_t i = 0; i < bucket.values; ++i) {
    const float value = x.value(bucket.value(i));
    finite = finite && std::isfinite(value);
    amax = std::max(amax, std::abs(value));
  }
  const float multiplier = format.largest / (kEpsilon + amax);
  for (std::int64_t i = 0; i < bucket.values; ++i) {
    payload[bucket.code(i)] =
        finite ? format.code(x.value(bucket.value(i)) * multiplier) : kNanCode;
  }
  set_word(payload, bucket.multiplier(),
           finite ? std::bit_cast<std::uint32_t>(multiplier) : kNanMultiplier);
}

void decode_bucket(const Array& payload, const Bucket& bucket, Format format, Array& out) {
  const auto multiplier = std::bit_cast<float>(word_at(payload, bucket.multiplier()));
  for (std::int64_t i = 0; i < bucket.values && bucket.value(i).column < out.shape.columns; ++i) {
    out.set(bucket.value(i), format.number(payload[bucket.code(i)]) / multiplier);
  }
}

}  // namespace

std::uint32_t word_at(const Array& payload, Index first) {
  std::uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= payload[{0, first.row, first.column + i}] << 8 * i;
  return word;
}

void set_word(Array& payload, Index first, std::uint32_t word) {
  for (int i = 0; i < 4; ++i) payload[{0, first.row, first.column + i}] = word >> 8 * i & 0xFF;
}

Array encode(const Array& x, Direction direction) {
  const std::int64_t rows = x.shape.rows;
  const std::int64_t columns = x.shape.columns;
  const std::int64_t codes = columns + (-columns & 3);
  Array payload(kByte, {1, rows, codes + 8});
  for (std::int64_t row = 0; row < rows && columns > 0; ++row) {
    encode_bucket(x, {row, 0, codes, 0, columns}, Format::of(direction), rows > 20 ? kEpsilon : 0,
                  payload);
  }
  return payload;
}

Array encode_padded(const Array& x, Direction direction, std::int64_t row_dim) {
  const std::int64_t rows = x.shape.rows;
  const std::int64_t columns = x.shape.columns;
  const std::int64_t buckets = (columns + row_dim - 1) / row_dim;
  Array payload(kByte, {1, rows, buckets * (row_dim + 8)});
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t j = 0; j < buckets; ++j) {
      const std::int64_t values = std::min(row_dim, columns - j * row_dim);
      const Bucket bucket{row, j * (row_dim + 8), row_dim, j * row_dim, values};
      encode_bucket(x, bucket, Format::of(direction), 0, payload);
      const std::int64_t early_tag = rows == 1 ? -(buckets - 1 - j) : -(columns / row_dim - j);
      set_word(payload, bucket.tag(), j == buckets - 1 ? row_dim - values : early_tag);
    }
  }
  return payload;
}

Array decode(const Array& payload, Array out, Direction direction) {
  const std::int64_t codes = payload.shape.columns - 8;
  for (std::int64_t row = 0; row < payload.shape.rows; ++row) {
    decode_bucket(payload, {row, 0, codes, 0, codes}, Format::of(direction), out);
  }
  return out;
}

Array decode_padded(const Array& payload, Array out, Direction direction, std::int64_t row_dim) {
  for (std::int64_t row = 0; row < payload.shape.rows; ++row) {
    Bucket bucket{row, 0, row_dim, 0, 0};
    for (; bucket.first_byte < payload.shape.columns; bucket.first_byte += row_dim + 8) {
      const auto tag = static_cast<std::int32_t>(word_at(payload, bucket.tag()));
      bucket.values = row_dim - std::clamp<std::int64_t>(tag, 0, row_dim);
      decode_bucket(payload, bucket, Format::of(direction), out);
      bucket.first_column += bucket.values;
    }
  }
  return out;
}

}  // namespace octavo::test::wire
