#include "harness/random.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

namespace octavo::test {

std::vector<std::int64_t> Random::permutation(std::int64_t count) {
  std::vector<std::int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  for (std::int64_t left = count; left > 1; --left)
    std::swap(numbers[left - 1], numbers[bits() % left]);
  return numbers;
}

Array Random::patterns(DType dtype, Shape shape) {
  Array array(dtype, shape);
  for (std::uint32_t& element : array.elements) element = bits() >> (32 - 8 * element_bytes(dtype));
  return array;
}

Array Random::integers(DType dtype, Shape shape, int largest) {
  return Array::generate(dtype, shape,
                         [&](Index) { return static_cast<float>(between(-largest, largest)); });
}

Array Random::uniform(DType dtype, Shape shape, float low, float high) {
  return Array::generate(dtype, shape,
                         [&](Index) { return low + (high - low) * std::abs(uniform()); });
}

Array Random::powers_of_two(Shape shape, int low, int high) {
  return Array::generate(DType::float32, shape,
                         [&](Index) { return std::ldexp(1.0F, between(low, high)); });
}

Array Random::scales(Shape shape, int low, int high) {
  return Array::generate(DType::float32, shape, [&](Index) {
    const float mantissa = 1 + std::abs(uniform());
    return std::ldexp(mantissa, between(low, high));
  });
}

Array Random::activations(DType dtype, Shape shape) {
  const Array row_sizes = powers_of_two({shape.batches, shape.rows, 1}, -8, 3);
  const Array column_sizes = powers_of_two({shape.batches, 1, shape.columns}, -8, 3);
  const float corner = between(0, 1) == 0 ? 0.5F : -9000.0F;
  return Array::generate(dtype, shape, [&](Index index) {
    const auto [batch, row, column] = index;
    const float row_size = row_sizes.value({batch, row, 0});
    const float column_size = column_sizes.value({batch, 0, column});
    const bool last_row = row == shape.rows - 1;
    const bool last_column = column == shape.columns - 1;
    const float value = uniform();
    if (last_row && last_column && batch == shape.batches - 1) return corner;
    if (row % 16 == 5 || column % 32 == 11) return value * 0.0F;  // zeros of both signs
    if (row % 16 == 9 || column % 32 == 19) return value * 1e-13F;
    if (last_column && row % 3 == 0) return (value + 12) * row_size;
    if (last_row && column % 3 == 0) return (value - 12) * column_size;
    return value * row_size * column_size;
  });
}

Array Random::gates(DType dtype, Shape shape) {
  constexpr float kSizes[] = {0, 0.01F, 1, 3, 3, 6, 6, 20, 200};
  return Array::generate(dtype, shape, [&](Index) {
    const float size = pick(kSizes);
    return size * uniform();
  });
}

Array Random::row_weights(std::int64_t rows) {
  return Array::generate(DType::float32, {1, rows, 1},
                         [&](Index index) { return index.row % 16 == 2 ? 0 : uniform(); });
}

void Random::spoil(Array& array) {
  if (array.elements.empty()) return;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const std::uint32_t sign = encode(array.dtype, -0.0F);
  const std::uint32_t nan = encode(array.dtype, std::numeric_limits<float>::quiet_NaN());
  for (const std::uint32_t pattern :
       {encode(array.dtype, kInfinity), encode(array.dtype, -kInfinity), sign | (nan - 1)}) {
    array.elements[bits() % array.elements.size()] = pattern;
  }
}

}  // namespace octavo::test
