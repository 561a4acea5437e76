// Finds the scale of an element, whatever the granularity and the scales' strides.
#pragma once

#include <cstdint>

#include "octavo/quantized.h"

namespace octavo {

inline constexpr int kTileShift = 7;
static_assert(1 << kTileShift == kTileLength);

/// One float for each group of a matrix. An axis along which all elements share it has stride 0.
struct ScaleMap {
  float* data = nullptr;
  Strides strides;
  int row_shift = 0;
  int column_shift = 0;

  static constexpr ScaleMap of(const View& scale, Granularity granularity) {
    const bool block = granularity == Granularity::block;
    return {static_cast<float*>(scale.data),
            {scale.shape.batches > 1 ? scale.strides.batch : 0,
             scale.shape.rows > 1 ? scale.strides.row : 0,
             scale.shape.columns > 1 ? scale.strides.column : 0},
            block || granularity == Granularity::column_tile ? kTileShift : 0,
            block || granularity == Granularity::row_tile ? kTileShift : 0};
  }

  static constexpr ScaleMap of(const QuantizedView& view) {
    return of(view.scale, view.granularity);
  }

  constexpr explicit operator bool() const { return data != nullptr; }

  /// The scale of the element at these coordinates, which aren't those of its group.
  constexpr float* at(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return data + batch * strides.batch + (row >> row_shift) * strides.row +
           (column >> column_shift) * strides.column;
  }

  /// An empty map is 1 everywhere.
  constexpr float value(std::int64_t batch, std::int64_t row, std::int64_t column) const {
    return data != nullptr ? *at(batch, row, column) : 1.0F;
  }

  constexpr ScaleMap transposed() const {
    return {data, {strides.batch, strides.column, strides.row}, column_shift, row_shift};
  }
};

}  // namespace octavo
