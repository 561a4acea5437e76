// Views of memory that the caller owns.
#pragma once

#include <cstdint>

namespace octavo {

enum class DType : std::uint8_t { float32, float16, bfloat16, e4m3, e5m2 };

constexpr bool is_fp8(DType dtype) { return dtype == DType::e4m3 || dtype == DType::e5m2; }

constexpr int element_bytes(DType dtype) {
  if (dtype == DType::float32) return 4;
  return is_fp8(dtype) ? 1 : 2;
}

struct Shape {
  std::int64_t batches = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  constexpr std::int64_t elements() const { return batches * rows * columns; }
  constexpr bool operator==(const Shape&) const = default;
};

/// Strides in elements. The stride of an axis of length 1 is never used. A view that is only read
/// may repeat elements; in one that is written, no rows, columns or matrices may overlap.
struct Strides {
  std::int64_t batch = 0;
  std::int64_t row = 0;
  std::int64_t column = 0;
};

/// A stack of matrices. A single matrix is a stack of one, and a vector is a matrix of one row.
struct View {
  void* data = nullptr;
  DType dtype = DType::float32;
  Shape shape;
  Strides strides;

  static constexpr View contiguous(void* data, DType dtype, Shape shape) {
    return {data, dtype, shape, {shape.rows * shape.columns, shape.columns, 1}};
  }

  constexpr View transposed() const {
    return {data,
            dtype,
            {shape.batches, shape.columns, shape.rows},
            {strides.batch, strides.column, strides.row}};
  }

  template <typename Element>
  constexpr Element* at(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return static_cast<Element*>(data) + batch * strides.batch + row * strides.row +
           column * strides.column;
  }
};

}  // namespace octavo
