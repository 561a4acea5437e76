#include "cpu/strided.h"

#include <cstddef>
#include <cstring>

#include "numerics/formats.h"

namespace octavo::cpu {
namespace {

void* address(const View& matrix, std::int64_t row, std::int64_t column) {
  const std::int64_t offset = row * matrix.strides.row + column * matrix.strides.column;
  return static_cast<std::byte*>(matrix.data) + offset * element_bytes(matrix.dtype);
}

CodeRows code_rows(const View& matrix) {
  return {static_cast<std::uint8_t*>(matrix.data), matrix.strides.row};
}

}  // namespace

void load_row(const Kernels& kernels, const View& matrix, std::int64_t row, float* values) {
  const int count = static_cast<int>(matrix.shape.columns);
  if (is_row_major(matrix))
    return kernels.load(address(matrix, row, 0), matrix.dtype, count, values);
  visit_dtype(matrix.dtype, [&]<typename T>(T) {
    for (int i = 0; i < count; ++i) values[i] = to_float(*matrix.at<T>(0, row, i));
  });
}

void store_row(const Kernels& kernels, const float* values, const View& matrix, std::int64_t row) {
  const int count = static_cast<int>(matrix.shape.columns);
  if (is_row_major(matrix)) {
    return kernels.store(values, count, matrix.dtype, address(matrix, row, 0));
  }
  for (int i = 0; i < count; ++i)
    kernels.store(values + i, 1, matrix.dtype, address(matrix, row, i));
}

void move_codes(const Kernels& kernels, const View& from, const View& to) {
  if (!is_row_major(to)) return move_codes(kernels, from.transposed(), to.transposed());
  const int rows = static_cast<int>(to.shape.rows);
  const int columns = static_cast<int>(to.shape.columns);
  if (reads_better_transposed(from)) {
    return kernels.transpose(code_rows(from.transposed()), columns, rows, code_rows(to));
  }
  for (int row = 0; row < rows; ++row) {
    auto* codes = to.at<std::uint8_t>(0, row, 0);
    if (is_row_major(from)) {
      std::memcpy(codes, address(from, row, 0), columns);
    } else {
      for (int i = 0; i < columns; ++i) codes[i] = *from.at<std::uint8_t>(0, row, i);
    }
  }
}

}  // namespace octavo::cpu
