// The groups of elements that share a scale within one tile of 128 x 128.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/kernels/kernels.h"
#include "cpu/regions.h"
#include "plan/scale_map.h"

namespace octavo::cpu {

/// Holds a float for each group. Whatever the granularity, the groups of a tile are its rows, its
/// columns, or the whole of it.
class TileGroups {
 public:
  enum class Kind : std::uint8_t { whole, rows, columns };

  /// Starts with zeros, grouped as `map` groups the tile.
  TileGroups(const ScaleMap& map, const Region& tile) : tile_(tile) {
    if (map.strides.row != 0 && map.row_shift == 0) kind_ = Kind::rows;
    if (map.strides.column != 0 && map.column_shift == 0) kind_ = Kind::columns;
  }

  /// The entries of `map` for the tile; ones if it is empty.
  static TileGroups read(const ScaleMap& map, const Region& tile) {
    TileGroups groups(map, tile);
    for (int i = 0; i < groups.size(); ++i) groups[i] = map ? groups.entry(map, i) : 1.0F;
    return groups;
  }

  int size() const {
    if (kind_ == Kind::whole) return 1;
    return static_cast<int>(kind_ == Kind::rows ? tile_.rows : tile_.columns);
  }

  float& operator[](int group) { return values_[group]; }

  /// Where `map` keeps its float for a group.
  float& entry(const ScaleMap& map, int group) const {
    return *map.at(tile_.batch, tile_.row + (kind_ == Kind::rows ? group : 0),
                   tile_.column + (kind_ == Kind::columns ? group : 0));
  }

  Factors along(int row) const {
    return {&values_[kind_ == Kind::rows ? row : 0], kind_ != Kind::columns};
  }

  /// Multiplies a row of the tile by its groups' floats.
  void multiply(int row, const float* values, float* products) const {
    const Factors factors = along(row);
    const float first = factors[0];
    if (factors.uniform) {
      for (int i = 0; i < tile_.columns; ++i) products[i] = values[i] * first;
    } else {
      for (int i = 0; i < tile_.columns; ++i) products[i] = values[i] * factors.data[i];
    }
  }

  /// Raises each group's float to its largest magnitude in a row of the tile.
  void raise(const Kernels& kernels, int row, const float* values) {
    const int count = static_cast<int>(tile_.columns);
    if (kind_ == Kind::columns) return kernels.amax_each(values, count, values_.data());
    float& amax = values_[kind_ == Kind::rows ? row : 0];
    amax = kernels.amax(values, count, amax);
  }

 private:
  Region tile_;
  Kind kind_ = Kind::whole;
  std::array<float, kTileLength> values_{};
};

}  // namespace octavo::cpu
