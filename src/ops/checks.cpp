#include "ops/checks.h"

#include <array>
#include <cstdint>

#include "plan/layout.h"

namespace octavo {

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

void Checks::float_view(std::string_view name, const View& view) const {
  if (is_fp8(view.dtype)) {
    fail<TypeError>(name, " is ", view.dtype, ", but must be float32, float16 or bfloat16");
  }
  memory(name, view);
}

void Checks::quantized_view(std::string_view name, const QuantizedView& view) const {
  if (!is_fp8(view.data.dtype)) {
    fail<TypeError>("the data of ", name, " is ", view.data.dtype,
                    ", but must be float8_e4m3fn or float8_e5m2");
  }
  if (view.scale.dtype != DType::float32) {
    fail<TypeError>("the scale of ", name, " is ", view.scale.dtype, ", but must be float32");
  }
  const Shape wanted = scale_shape(view.data.shape, view.granularity);
  if (view.scale.shape != wanted) {
    fail("the scale of ", name, " has the shape ", view.scale.shape, ", but data of ",
         view.data.shape, " with granularity ", view.granularity, " needs ", wanted);
  }
  memory(name, view.data);
  memory(name, view.scale);
}

void Checks::output(std::string_view name, const View& view, Shape wanted) const {
  float_view(name, view);
  shape(name, view, wanted);
  if (view.shape.elements() > 0 && !is_row_major(view)) {
    fail(name, " has a column stride of ", view.strides.column, ", but must be row-major");
  }
}

void Checks::vector(std::string_view name, const View& view, std::int64_t length) const {
  float_view(name, view);
  if (view.shape != Shape{1, 1, length}) {
    fail(name, " has ", view.shape.elements(), " values, but must be one row of ", length,
         ", one for each column of the output");
  }
}

void Checks::shape(std::string_view name, const View& view, Shape wanted) const {
  if (view.shape != wanted) fail(name, " has the shape ", view.shape, ", but must be ", wanted);
}

}  // namespace octavo
