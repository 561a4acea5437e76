// The fixture of the codec's tests. A `row_dim` of kPlain stands for the format without buckets.
#pragma once

#include <cstdint>

#include "harness/device_test.h"
#include "harness/wire_reference.h"

namespace octavo::test {

using codec::Direction;

inline constexpr Direction kDirections[] = {Direction::forward, Direction::backward};
inline constexpr std::int64_t kPlain = 0;

inline constexpr Layout kPayloadLayouts[] = {
    kPacked,
    kAligned,
    {"packed rows from 4 past aligned", Layout::Lines::packed, false, 1, 4},
    {"rows 12 past aligned", Layout::Lines::aligned, false, 1, 12}};

class CodecTest : public OnEachDevice {
 protected:
  /// Each draws the payload's layout, and compares with the reference bit for bit.
  Verdict encodes(const Array& values, Direction direction, std::int64_t row_dim,
                  const Layout& layout = kPacked);
  /// Columns that no bucket reaches must keep their poison.
  Verdict decodes(const Array& bytes, Direction direction, std::int64_t row_dim, DType dtype,
                  std::int64_t columns, const Layout& layout = kPacked);

  Direction any_direction() { return random_.pick(kDirections); }
  DType any_dtype() { return random_.pick(kFloatTypes); }
};

}  // namespace octavo::test
