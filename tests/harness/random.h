// Test data that is the same on every machine.
#pragma once

#include <cstdint>
#include <iterator>
#include <vector>

#include "harness/array.h"

namespace octavo::test {

class Random {
 public:
  Random() = default;
  /// The product keeps the sequences of neighbouring seeds apart.
  explicit Random(std::uint64_t seed) : state_(seed * 0x9E3779B97F4A7C15U) {}

  /// The upper half of a linear congruential generator with Knuth's constants.
  std::uint32_t bits() {
    state_ = state_ * 6364136223846793005U + 1442695040888963407U;
    return static_cast<std::uint32_t>(state_ >> 32);
  }

  /// Both ends included.
  int between(int low, int high) {
    return low + static_cast<int>(bits() % static_cast<std::uint32_t>(high - low + 1));
  }

  template <typename Choices>
  auto pick(const Choices& choices) {
    return choices[bits() % std::size(choices)];
  }

  /// From -1 to 1.
  float uniform() { return static_cast<float>(static_cast<std::int32_t>(bits())) * 0x1p-31F; }

  /// Of the numbers below `count`.
  std::vector<std::int64_t> permutation(std::int64_t count);

  /// Any bit pattern at all.
  Array patterns(DType dtype, Shape shape);
  Array integers(DType dtype, Shape shape, int largest);
  Array uniform(DType dtype, Shape shape, float low, float high);
  /// Float32, with exponents between the two.
  Array powers_of_two(Shape shape, int low, int high);
  /// The same with random mantissas.
  Array scales(Shape shape, int low, int high);

  /// Finite input for a quantizer. Magnitudes differ from row to row and from column to column,
  /// many groups have their amax at an edge, and some hold only zeros or tiny values.
  Array activations(DType dtype, Shape shape);
  /// Input for an activation: mostly where it bends, but also far out in both tails.
  Array gates(DType dtype, Shape shape);
  /// A column of float32 with both signs and some zeros.
  Array row_weights(std::int64_t rows);
  /// Overwrites three elements of 16 or 32 bits with NaN and both infinities.
  void spoil(Array& array);

 private:
  std::uint64_t state_ = 1;
};

}  // namespace octavo::test
