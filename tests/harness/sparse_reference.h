// 2:4 sparsity by sorting, one group at a time. It shares neither the choice nor the layout with
// the library.
#pragma once

#include <cstdint>

#include "harness/array.h"
#include "numerics/sparsity.h"

namespace octavo::test {

/// For each group of a row, up to a whole step: the first kept place, plus four times the second.
using Nibbles = Stack<std::uint8_t>;

inline constexpr std::uint8_t kPatterns[] = {0x4, 0x8, 0x9, 0xC, 0xD, 0xE};

struct SparseArray {
  Shape shape;
  QuantizedArray kept;
  Nibbles nibbles;
};

}  // namespace octavo::test

namespace octavo::test::reference {

Nibbles largest_two(const Array& x, Keep keep);
Nibbles other_two(Nibbles nibbles);

/// Two elements for each group, with +0 for a place past the end.
Array packed(const Array& x, const Nibbles& nibbles);
/// With +0 in the other places.
Array unpacked(const Array& kept, const Nibbles& nibbles, Shape shape);

Array rectified(Array x);
/// Float32.
Array squared(const Array& x);
/// [batches, rows, 2]: `before`, plus the rectified x's non-zeros and how many of them 2:4 drops.
Array pruning_counts(const Array& x, Array before);

/// The rows of a matrix, dealt out from its four quarters in turn, and then zeros to a whole step.
Array in_token_order(const Array& x);

}  // namespace octavo::test::reference
