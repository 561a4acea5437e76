#include "harness/tensor.h"

#include <algorithm>
#include <cstddef>

#include "plan/layout.h"

namespace octavo::test {
namespace {

/// Without memory yet.
View lay_out(DType dtype, Shape shape, Layout layout) {
  if (layout.by_columns) {
    layout.by_columns = false;
    return lay_out(dtype, {shape.batches, shape.columns, shape.rows}, layout).transposed();
  }
  const std::int64_t length = shape.columns * layout.step;
  const auto with_strides = [&](std::int64_t batch, std::int64_t row) {
    return View{nullptr, dtype, shape, {batch, row, layout.step}};
  };
  if (layout.lines == Layout::Lines::packed) return with_strides(shape.rows * length, length);
  if (layout.lines == Layout::Lines::shared) return with_strides(length, 0);
  const std::int64_t row = layout.lines == Layout::Lines::odd
                               ? (length + 1) | 1
                               : round_up(length + 1, kRowAlignmentBytes / element_bytes(dtype));
  return with_strides((shape.rows + 1) * row, row);
}

std::int64_t position(const View& view, Index index) {
  return index.batch * view.strides.batch + index.row * view.strides.row +
         index.column * view.strides.column;
}

/// Keeps the view's alignment.
std::int64_t guard_length(const View& view, const Layout& layout) {
  if (!layout.has_guards) return 0;
  return round_up(std::max(view.strides.row, view.strides.column),
                  std::int64_t{kWorkspaceAlignment});
}

/// Poison up to the view's last element and its guard, and no further.
std::vector<std::byte> poisoned_image(const View& view, std::int64_t offset, std::int64_t guard) {
  const auto [batches, rows, columns] = view.shape;
  if (view.shape.elements() == 0) return {};
  const std::int64_t elements = offset + position(view, {batches - 1, rows - 1, columns - 1}) + 1;
  return std::vector<std::byte>((elements + guard) * element_bytes(view.dtype), kPoison);
}

std::vector<std::byte> image_of(const Array& array, const View& view, std::int64_t offset,
                                std::int64_t guard) {
  std::vector<std::byte> image = poisoned_image(view, offset, guard);
  const int size = element_bytes(view.dtype);
  for_each_index(view.shape, [&](Index index) {
    std::byte* element = &image[(offset + position(view, index)) * size];
    for (int i = 0; i < size; ++i) element[i] = static_cast<std::byte>(array[index] >> 8 * i);
  });
  return image;
}

void* start_of(const Buffer& buffer, DType dtype, std::int64_t offset) {
  return buffer.bytes().empty() ? nullptr : &buffer.bytes()[offset * element_bytes(dtype)];
}

}  // namespace

Tensor::Tensor(DeviceKind device, DType dtype, Shape shape, const Layout& layout)
    : view_(lay_out(dtype, shape, layout)),
      guard_(guard_length(view_, layout)),
      offset_(guard_ + layout.offset),
      buffer_(device, poisoned_image(view_, offset_, guard_)) {
  view_.data = start_of(buffer_, view_.dtype, offset_);
}

Tensor::Tensor(DeviceKind device, const Array& array, const Layout& layout)
    : view_(lay_out(array.dtype, array.shape, layout)),
      guard_(guard_length(view_, layout)),
      offset_(guard_ + layout.offset),
      buffer_(device, image_of(array, view_, offset_, guard_)) {
  view_.data = start_of(buffer_, view_.dtype, offset_);
}

Tensor::Contents Tensor::inspect() const {
  const std::vector<std::byte> image = buffer_.download();
  std::vector<std::byte> gaps = image;
  const int size = element_bytes(view_.dtype);
  Contents contents{Array(view_.dtype, view_.shape), {}};
  for_each_index(view_.shape, [&](Index index) {
    const std::int64_t first = (offset_ + position(view_, index)) * size;
    std::uint32_t bits = 0;
    for (int i = 0; i < size; ++i) {
      bits |= std::to_integer<std::uint32_t>(image[first + i]) << 8 * i;
      gaps[first + i] = kPoison;
    }
    contents.array[index] = bits;
  });
  for (std::int64_t byte = 0; byte < std::ssize(gaps); ++byte) {
    if (gaps[byte] == kPoison) continue;
    contents.stray_writes.push_back(byte / size - offset_);
    byte |= size - 1;  // on to the next element
  }
  return contents;
}

QuantizedTensor QuantizedTensor::poisoned(DeviceKind device, DType dtype, Shape shape,
                                          Granularity granularity, const Layout& code_layout,
                                          const Layout& scale_layout) {
  return {Tensor(device, dtype, shape, code_layout),
          Tensor(device, DType::float32, scale_shape(shape, granularity), scale_layout),
          granularity};
}

QuantizedTensor QuantizedTensor::of(DeviceKind device, const QuantizedArray& array,
                                    const Layout& code_layout, const Layout& scale_layout) {
  return {Tensor(device, array.codes, code_layout), Tensor(device, array.scales, scale_layout),
          array.granularity};
}

}  // namespace octavo::test
