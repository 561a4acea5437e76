// One step of AdamW for any number of parameters.
#pragma once

#include <cstdint>
#include <span>

#include "numerics/adamw.h"
#include "octavo/quantized.h"
#include "plan/divisor.h"
#include "plan/layout.h"

namespace octavo {

/// Where a shard lies in the whole parameter. Random bits depend on an element's place there.
struct ShardOrigin {
  std::int64_t row = 0;
  std::int64_t column = 0;  ///< a multiple of kTileLength where the moments are codes
  std::int64_t whole_columns = 0;
};

/// Up to kTileLength neighbours in a row, which share their scales.
struct RowTile {
  std::uint32_t row;
  std::int64_t column;
  int length;  ///< 0 for a tile past the last
};

/// The memory of one parameter's step. It is smaller than its views, so that many fit a launch.
struct AdamWTensor {
  struct Matrix {
    Matrix() = default;
    explicit Matrix(const View& view)
        : data(view.data),
          row_stride(view.strides.row),
          column_stride(view.strides.column),
          dtype(view.dtype) {}

    template <typename T>
    constexpr T* at(std::uint32_t row, std::int64_t column) const {
      return static_cast<T*>(data) + row * row_stride + column * column_stride;
    }

    void* data = nullptr;
    std::int64_t row_stride = 0;
    std::int64_t column_stride = 0;
    DType dtype = DType::float32;
  };

  /// Divisor's limit.
  static constexpr std::int64_t kMaxTiles = (std::int64_t{1} << 31) - (1 << 16);

  /// Sets the members that describe a shape of at most kMaxTiles.
  constexpr void lay_out(Shape shape, const ShardOrigin& origin) {
    columns = shape.columns;
    const std::int64_t across = ceil_div(columns, kTileLength);
    tiles = static_cast<std::uint32_t>(shape.rows * across);
    if (tiles > 0) tiles_per_row = Divisor(static_cast<std::uint32_t>(across));
    tiles_per_whole_row = static_cast<std::uint32_t>(ceil_div(origin.whole_columns, kTileLength));
    origin_tile =
        static_cast<std::uint32_t>(origin.row * tiles_per_whole_row + origin.column / kTileLength);
    origin_in_tile = static_cast<int>(origin.column % kTileLength);
  }

  constexpr bool has_codes() const { return first_scales != nullptr; }

  /// Tiles are numbered row by row, as their scales are.
  constexpr RowTile tile(std::uint32_t index) const {
    const std::uint32_t row = tiles_per_row.quotient(index);
    const std::int64_t column = std::int64_t{index - row * tiles_per_row.value()} * kTileLength;
    const std::int64_t rest = index < tiles ? columns - column : 0;
    return {row, column, static_cast<int>(rest < kTileLength ? rest : kTileLength)};
  }

  /// The number, modulo 2^32, of the whole parameter's tile that holds an element.
  constexpr std::uint32_t whole_tile(std::uint32_t row, std::int64_t column) const {
    const auto along = static_cast<std::uint64_t>(origin_in_tile + column) / kTileLength;
    return origin_tile + row * tiles_per_whole_row + static_cast<std::uint32_t>(along);
  }

  /// Of an element in either moment.
  constexpr std::int64_t offset(std::uint32_t row, std::int64_t column) const {
    return row * columns + column;
  }

  Matrix weight;
  Matrix gradient;
  /// Contiguous. With scales, the e4m3 codes of the first moment and of the second's root. Without,
  /// both moments in float32.
  void* first = nullptr;
  void* second = nullptr;
  float* first_scales = nullptr;
  float* root_scales = nullptr;
  AdamWCoefficients* coefficients = nullptr;  ///< workspace, which its StepCounter fills
  std::int64_t columns = 0;
  Divisor tiles_per_row;
  std::uint32_t tiles = 0;
  std::uint32_t tiles_per_whole_row = 0;
  std::uint32_t origin_tile = 0;
  int origin_in_tile = 0;
};

/// What a loss scaler has left on the device. Either may be null.
struct LossScaling {
  const float* gradient_scale = nullptr;
  const float* found_infinity = nullptr;  ///< unless it is 0, the step changes nothing
};

/// Counts a parameter's step, and works out its coefficients, before any element is touched. Both
/// happen on the device, so a captured step can be replayed, and a skipped one needs no wait.
struct StepCounter {
  OCTAVO_HOST_DEVICE void count(const LossScaling& scaling) const {
    if (scaling.found_infinity != nullptr && *scaling.found_infinity != 0) {
      *coefficients = {};
      return;
    }
    AdamWSettings now = settings;
    if (learning_rate != nullptr) now.learning_rate = *learning_rate;
    const float scale = scaling.gradient_scale != nullptr ? *scaling.gradient_scale : 1;
    *coefficients = {now, parameter, ++*steps, scale};
  }

  AdamWSettings settings;
  const float* learning_rate = nullptr;  ///< if set, in place of the settings'
  std::int64_t* steps = nullptr;
  AdamWCoefficients* coefficients = nullptr;
  std::uint32_t parameter = 0;  ///< its number, which picks its random stream
};

struct AdamWJob {
  std::span<const StepCounter> counters;
  std::span<const AdamWTensor> tensors;  ///< those that aren't empty
  LossScaling scaling;
};

/// The whole step of an element whose moments are float32.
OCTAVO_HOST_DEVICE void step_with_float_moments(const AdamWTensor& tensor,
                                                const AdamWCoefficients& coefficients,
                                                std::uint32_t row, std::int64_t column) {
  const float gradient = visit_float(tensor.gradient.dtype, [&]<typename T>(T) {
    return to_float(*tensor.gradient.at<T>(row, column));
  });
  float& first = static_cast<float*>(tensor.first)[tensor.offset(row, column)];
  float& second = static_cast<float*>(tensor.second)[tensor.offset(row, column)];
  const float new_first = coefficients.add_to_first(first, coefficients.first_decay, gradient);
  const float new_second = coefficients.add_to_second(second * coefficients.second_decay, gradient);
  const bool are_finite = is_finite(new_first) && is_finite(new_second);
  first = are_finite ? new_first : 0;
  second = are_finite ? new_second : 0;

  const int in_tile = static_cast<int>((tensor.origin_in_tile + column) % kTileLength);
  const std::uint32_t random =
      coefficients.random.first_word(tensor.whole_tile(row, column)) * RandomStream::leap(in_tile);
  visit_float(tensor.weight.dtype, [&]<typename T>(T) {
    T& weight = *tensor.weight.at<T>(row, column);
    const float value =
        coefficients.updated(to_float(weight), {new_first, portable_sqrt(new_second)});
    weight = from_leading_bits<T>(round_at_random<T>(value, random));
  });
}

}  // namespace octavo
