#include "graph/tensor.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace octavo::graph {
namespace {

constexpr double kUnwritten = std::numeric_limits<double>::quiet_NaN();

Numbers strided_offsets(const Numbers& shape, const Numbers& strides) {
  return offsets_of(shape, [&](int axis, std::int64_t index) { return index * strides[axis]; });
}

}  // namespace

Numbers row_major_strides(const Numbers& shape) {
  Numbers strides(shape.size(), 1);
  for (int axis = static_cast<int>(shape.size()) - 1; axis > 0; --axis) {
    strides[axis - 1] = strides[axis] * shape[axis];
  }
  return strides;
}

Numbers offsets_of(const Numbers& shape,
                   const std::function<std::int64_t(int, std::int64_t)>& offset) {
  Numbers offsets{0};
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    const std::int64_t length = shape[axis];
    Numbers finer(offsets.size() * length);
    for (std::int64_t index = 0; index < length; ++index) {
      const std::int64_t step = offset(axis, index);
      for (std::int64_t outer = 0; outer < std::ssize(offsets); ++outer) {
        finer[outer * length + index] = offsets[outer] + step;
      }
    }
    offsets = std::move(finer);
  }
  return offsets;
}

Memory::Memory(const Tensor& tensor, const Numbers& strides) {
  const Numbers offsets = strided_offsets(tensor.shape, strides);
  if (offsets.empty()) return;
  buffer_->assign(offsets.back() + 1, kUnwritten);
  for (std::size_t index = 0; index < offsets.size(); ++index) {
    (*buffer_)[offsets[index]] = tensor.elements[index];
  }
}

Memory Memory::advanced(std::int64_t elements) const {
  Memory memory = *this;
  memory.start_ += elements;
  return memory;
}

Tensor Memory::read(const Numbers& shape, const Numbers& strides) const {
  const Numbers offsets = strided_offsets(shape, strides);
  Tensor tensor{shape, std::vector<double>(offsets.size())};
  std::ranges::transform(offsets, tensor.elements.begin(), [&](std::int64_t offset) {
    return start_ + offset < std::ssize(*buffer_) ? (*buffer_)[start_ + offset] : kUnwritten;
  });
  return tensor;
}

}  // namespace octavo::graph
