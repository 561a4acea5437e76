// Stacks of matrices on the host, as inputs and as expectations.
#pragma once

#include <cstdint>
#include <vector>

#include "octavo/quantized.h"

namespace octavo::test {

inline constexpr DType kFloatTypes[] = {DType::float32, DType::bfloat16, DType::float16};
inline constexpr DType kFp8Types[] = {DType::e4m3, DType::e5m2};
inline constexpr Granularity kGranularities[] = {Granularity::tensor,      Granularity::row,
                                                 Granularity::column,      Granularity::row_tile,
                                                 Granularity::column_tile, Granularity::block};

struct Index {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;
};

template <typename Function>
void for_each_index(Shape shape, const Function& function) {
  for (std::int64_t batch = 0; batch < shape.batches; ++batch) {
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      for (std::int64_t column = 0; column < shape.columns; ++column) {
        function(Index{batch, row, column});
      }
    }
  }
}

template <typename Element>
struct Stack {
  explicit Stack(Shape of) : shape(of), elements(of.elements()) {}

  Element& operator[](Index index) { return elements[position(index)]; }
  const Element& operator[](Index index) const { return elements[position(index)]; }

  std::int64_t position(Index index) const {
    return (index.batch * shape.rows + index.row) * shape.columns + index.column;
  }

  Shape shape;
  std::vector<Element> elements;
};

using Reals = Stack<double>;

/// What an element holds until it is written.
constexpr std::uint32_t poison_bits(DType dtype) { return ~0U >> (32 - 8 * element_bytes(dtype)); }

float decode(DType dtype, std::uint32_t bits);
std::uint32_t encode(DType dtype, float value);

/// The bits of each element of some dtype.
struct Array : Stack<std::uint32_t> {
  Array(DType of, Shape with) : Stack(with), dtype(of) {}

  /// Rounds `value_at(index)` into each element.
  template <typename Function>
  static Array generate(DType dtype, Shape shape, const Function& value_at) {
    Array array(dtype, shape);
    for_each_index(shape, [&](Index index) { array.set(index, value_at(index)); });
    return array;
  }

  float value(Index index) const { return decode(dtype, (*this)[index]); }
  void set(Index index, float value) { (*this)[index] = encode(dtype, value); }

  DType dtype;
};

struct QuantizedArray {
  Array codes;
  Array scales;
  Granularity granularity;
};

}  // namespace octavo::test
