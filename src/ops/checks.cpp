#include "ops/checks.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <utility>

#include "plan/layout.h"

namespace octavo {
namespace {

/// Conservative: false only if each axis steps past all that the axes with smaller strides cover.
bool may_overlap_itself(const View& view) {
  if (view.shape.elements() == 0) return false;
  std::array axes{std::pair(std::abs(view.strides.column), view.shape.columns),
                  std::pair(std::abs(view.strides.row), view.shape.rows),
                  std::pair(std::abs(view.strides.batch), view.shape.batches)};
  std::ranges::sort(axes);
  std::int64_t covered = 1;
  for (const auto& [stride, length] : axes) {
    if (length > 1 && stride < covered) return true;
    covered += (length - 1) * stride;
  }
  return false;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, DType dtype) {
  constexpr std::array kNames{"float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"};
  return stream << kNames.at(static_cast<std::size_t>(dtype));
}

std::ostream& operator<<(std::ostream& stream, Granularity granularity) {
  constexpr std::array kNames{"'tensor'", "'row'",    "'column'",
                              "(1, 128)", "(128, 1)", "(128, 128)"};
  return stream << kNames.at(static_cast<std::size_t>(granularity));
}

std::ostream& operator<<(std::ostream& stream, Shape shape) {
  stream << '[';
  if (shape.batches != 1) stream << shape.batches << ", ";
  return stream << shape.rows << ", " << shape.columns << ']';
}

void Checks::memory(std::string_view name, const View& view) const {
  if (view.shape.batches < 0 || view.shape.rows < 0 || view.shape.columns < 0) {
    fail(name, " has the shape ", view.shape, ", but no size can be negative");
  }
  if (view.shape.elements() == 0) return;
  if (view.data == nullptr) fail(name, " has the shape ", view.shape, " but no memory");
  if (reinterpret_cast<std::uintptr_t>(view.data) % element_bytes(view.dtype) != 0) {
    fail(name, " starts at ", view.data, ", which is not aligned for ", view.dtype, "; copy it");
  }
}

void Checks::no_overlap(std::string_view part, std::string_view name, const View& view) const {
  if (may_overlap_itself(view)) {
    fail(part, name, " has the shape ", view.shape, " with a batch stride of ", view.strides.batch,
         ", a row stride of ", view.strides.row, " and a column stride of ", view.strides.column,
         ", but it is written, so its rows, columns and matrices must not overlap");
  }
}

void Checks::float_view(std::string_view name, const View& view) const {
  if (is_fp8(view.dtype)) {
    fail<TypeError>(name, " is ", view.dtype, ", but must be float32, float16 or bfloat16");
  }
  memory(name, view);
}

void Checks::float_view(std::string_view name, const View& view, Shape wanted) const {
  float_view(name, view);
  shape(name, view, wanted);
}

void Checks::code_view(std::string_view name, const View& view) const {
  if (!is_fp8(view.dtype)) {
    fail<TypeError>(name, " is ", view.dtype, ", but must be float8_e4m3fn or float8_e5m2");
  }
  memory(name, view);
}

void Checks::quantized_view(std::string_view name, const QuantizedView& view) const {
  if (!is_fp8(view.data.dtype)) {
    fail<TypeError>("the data of ", name, " is ", view.data.dtype,
                    ", but must be float8_e4m3fn or float8_e5m2");
  }
  memory(name, view.data);
  scale(name, view.scale, view.data.shape, view.granularity);
}

void Checks::scale(std::string_view name, const View& view, Shape data,
                   Granularity granularity) const {
  if (view.dtype != DType::float32) {
    fail<TypeError>("the scale of ", name, " is ", view.dtype, ", but must be float32");
  }
  const Shape wanted = scale_shape(data, granularity);
  if (view.shape != wanted) {
    fail("the scale of ", name, " has the shape ", view.shape, ", but data of ", data,
         " with granularity ", granularity, " needs ", wanted);
  }
  memory(name, view);
}

void Checks::writable_rows(std::string_view name, const View& view) const {
  if (view.shape.elements() > 0 && !is_row_major(view)) {
    fail(name, " has a column stride of ", view.strides.column, ", but must be row-major");
  }
  no_overlap("", name, view);
}

void Checks::output(std::string_view name, const View& view, Shape wanted) const {
  float_view(name, view, wanted);
  writable_rows(name, view);
}

void Checks::code_output(std::string_view name, const View& view, Shape wanted) const {
  code_view(name, view);
  shape(name, view, wanted);
  writable_rows(name, view);
}

void Checks::product_output(std::string_view name, const View& view, Shape wanted) const {
  shape(name, view, wanted);
  const View rows = reads_better_transposed(view) ? view.transposed() : view;
  output(name, rows, rows.shape);
}

void Checks::quantized_output(std::string_view name, const QuantizedView& view,
                              bool scale_is_given) const {
  quantized_view(name, view);
  no_overlap("the data of ", name, view.data);
  if (!scale_is_given) no_overlap("the scale of ", name, view.scale);
}

void Checks::vector(std::string_view name, const View& view, std::int64_t length) const {
  float_view(name, view);
  if (view.shape != Shape{1, 1, length}) {
    fail(name, " has ", view.shape.elements(), " values, but must be one row of ", length,
         ", one for each column of the output");
  }
}

void Checks::word_rows(std::string_view name, const View& bytes) const {
  constexpr int kWordBytes = 4;
  memory(name, bytes);
  if (bytes.shape.elements() == 0) return;
  if (reinterpret_cast<std::uintptr_t>(bytes.data) % kWordBytes != 0 ||
      (bytes.shape.rows > 1 && bytes.strides.row % kWordBytes != 0)) {
    fail(name, " starts at ", bytes.data, " and has a row stride of ", bytes.strides.row,
         ", but both must be multiples of 4; copy it");
  }
}

void Checks::shape(std::string_view name, const View& view, Shape wanted) const {
  if (view.shape != wanted) fail(name, " has the shape ", view.shape, ", but must be ", wanted);
}

}  // namespace octavo
