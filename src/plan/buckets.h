// The wire codec's layout, as the row quantizer and the dequantizer see it.
//
// A row of the tensor is one matrix of a job, and each of its buckets is one row of that matrix:
// its codes, a float32 multiplier and an int32 tag. The plain format has one bucket to a row.
#pragma once

#include <cstdint>

#include "octavo/view.h"

namespace octavo {

inline constexpr int kBucketTrailerBytes = 8;

/// How a row cast lays out buckets. The default is ordinary rows: all whole, and none tagged.
struct Buckets {
  /// Whether a tag is written in the word after each row's scale.
  bool tagged = false;
  /// How many columns of each matrix's last row lie outside the input. Their codes are zero.
  std::int64_t unused_columns = 0;
  /// Tags count up from `first_tag`, but the last row gets `last_tag`.
  std::int32_t first_tag = 0;
  std::int32_t last_tag = 0;

  constexpr std::int64_t used_columns(Shape shape, std::int64_t row) const {
    return shape.columns - (row == shape.rows - 1 ? unused_columns : 0);
  }

  constexpr std::int32_t tag(Shape shape, std::int64_t row) const {
    return row == shape.rows - 1 ? last_tag : first_tag + static_cast<std::int32_t>(row);
  }
};

/// How many values a bucket yields. A damaged tag can't make that more than its codes, or negative.
constexpr std::int64_t bucket_values(std::int64_t codes, std::int32_t tag) {
  if (tag <= 0) return codes;
  return tag < codes ? codes - tag : 0;
}

}  // namespace octavo
