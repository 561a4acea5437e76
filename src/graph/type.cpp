#include "graph/type.h"

#include <algorithm>
#include <array>
#include <utility>

#include "plan/layout.h"

namespace octavo::graph {
namespace {

bool is_empty(const Lengths& shape) {
  return std::any_of(shape.begin(), shape.end(), [](const Length& length) { return length == 0; });
}

Type row_major(DType dtype, const Lengths& shape, const Length& row_stride) {
  Type type{dtype, shape, Lengths(shape.size(), 1)};
  Length stride = row_stride;
  for (int axis = type.rank() - 2; axis >= 0; --axis) {
    type.strides[axis] = stride;
    stride = stride * shape[axis];
  }
  return type;
}

/// Whether left < right, at least once the symbols are large. False where that depends on which of
/// them are large.
bool is_below(const Length& left, const Length& right) {
  const auto mine = left.terms();
  const auto theirs = right.terms();
  if (!std::includes(theirs.begin(), theirs.end(), mine.begin(), mine.end())) return false;
  return mine.size() < theirs.size() || left.factor() < right.factor();
}

}  // namespace

std::string text(const Type& type) {
  constexpr std::array kNames{"f32", "f16", "bf16", "e4m3", "e5m2"};
  std::string head = kNames.at(static_cast<std::size_t>(type.dtype)) + text(type.shape);
  if (type.strides.empty()) return head;
  std::string strides = text(type.strides);
  strides.front() = '{';
  strides.back() = '}';
  return head + strides;
}

Length element_count(const Lengths& shape) {
  Length count = 1;
  for (const Length& length : shape) count = count * length;
  return count;
}

Type contiguous(DType dtype, const Lengths& shape) {
  return row_major(dtype, shape, shape.empty() ? 1 : shape.back());
}

Type with_aligned_rows(DType dtype, const Lengths& shape) {
  if (shape.empty()) return contiguous(dtype, shape);
  const int unit = kRowAlignmentBytes / element_bytes(dtype);
  // If no `Length` can count the alignment units, allow one for each element.
  return row_major(dtype, shape, unit * shape.back().ceil_divided_by(unit).value_or(shape.back()));
}

Type layout_of_product(DType dtype, const Lengths& shape) {
  return is_fp8(dtype) ? with_aligned_rows(dtype, shape) : contiguous(dtype, shape);
}

Type with_last_axes_swapped(Type type) {
  const int last = type.rank() - 1;
  std::swap(type.shape[last - 1], type.shape[last]);
  std::swap(type.strides[last - 1], type.strides[last]);
  return type;
}

bool has_aligned_rows(const Type& type) {
  if (is_empty(type.shape)) return true;
  const int unit = kRowAlignmentBytes / element_bytes(type.dtype);
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (type.shape[axis] == 1) continue;
    const Length& stride = type.strides[axis];
    const bool suits =
        axis == type.rank() - 1 ? stride == 1 : stride.factor() > 0 && stride.is_multiple_of(unit);
    if (!suits) return false;
  }
  return true;
}

bool overlaps_itself(const Type& type) {
  if (is_empty(type.shape)) return false;
  for (int inner = 0; inner < type.rank(); ++inner) {
    if (type.shape[inner] == 1) continue;
    const Length& step = type.strides[inner];
    if (step == 0) return true;
    const Length extent = step * type.shape[inner];
    for (int outer = 0; outer < type.rank(); ++outer) {
      if (outer == inner || type.shape[outer] == 1) continue;
      const Length& stride = type.strides[outer];
      if ((stride == step || is_below(step, stride)) && is_below(stride, extent)) return true;
    }
  }
  return false;
}

bool lies_like(const Type& left, const Type& right) {
  if (left.dtype != right.dtype || left.shape != right.shape) return false;
  if (is_empty(left.shape)) return true;
  for (int axis = 0; axis < left.rank(); ++axis) {
    if (left.shape[axis] != 1 && left.strides[axis] != right.strides[axis]) return false;
  }
  return true;
}

std::optional<Lengths> strides_of_view(const Type& type, const Lengths& shape) {
  if (element_count(type.shape) != element_count(shape)) return std::nullopt;
  if (is_empty(shape)) return contiguous(type.dtype, shape).strides;

  // Going from the last axis to the first, each new axis is cut from a run of evenly spaced
  // elements. A run takes in another old axis only when it must, and only if that axis continues
  // its spacing.
  Lengths strides(shape.size());
  Length stride = 1;
  Length run = 1;
  int old_axis = type.rank();
  for (int axis = static_cast<int>(shape.size()) - 1; axis >= 0; --axis) {
    std::optional<Length> rest = run.divided_by(shape[axis]);
    while (!rest) {
      if (--old_axis < 0) return std::nullopt;
      if (type.shape[old_axis] == 1) continue;
      if (run == 1) stride = type.strides[old_axis];
      if (type.strides[old_axis] != stride * run) return std::nullopt;
      run = run * type.shape[old_axis];
      rest = run.divided_by(shape[axis]);
    }
    strides[axis] = stride;
    stride = stride * shape[axis];
    run = *rest;
  }
  return strides;
}

std::optional<Lengths> broadcast_shapes(const Lengths& left, const Lengths& right) {
  const bool left_is_longer = left.size() >= right.size();
  const Lengths& shorter = left_is_longer ? right : left;
  Lengths shape = left_is_longer ? left : right;
  auto length = shape.end() - std::ssize(shorter);
  for (const Length& other : shorter) {
    if (*length == 1) *length = other;
    if (other != 1 && other != *length) return std::nullopt;
    ++length;
  }
  return shape;
}

std::optional<Lengths> shape_of_scale(const Lengths& data, Granularity granularity) {
  using enum Granularity;
  if (granularity == tensor) return Lengths{};
  Lengths shape = data;
  Length& rows = shape[shape.size() - 2];
  Length& columns = shape.back();
  const auto count_tiles = [](Length& length) {
    const std::optional<Length> tiles = length.ceil_divided_by(kTileLength);
    if (tiles) length = *tiles;
    return tiles.has_value();
  };
  if (granularity == row) columns = 1;
  if (granularity == column) rows = 1;
  if ((granularity == block || granularity == column_tile) && !count_tiles(rows))
    return std::nullopt;
  if ((granularity == block || granularity == row_tile) && !count_tiles(columns))
    return std::nullopt;
  return shape;
}

}  // namespace octavo::graph
