#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/strided.h"

namespace octavo::cpu {
namespace {

float median_scale(const ScaleMap& scales, Interval tokens) {
  // Compare the bits as integers, so that NaN sorts too.
  std::array<std::uint32_t, kTileLength> bits{};
  int count = 0;
  for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
    const std::uint32_t own = magnitude_bits(scales.value(0, token, 0));
    if (own > bits_of(kMinScale)) bits.at(count++) = own;
  }
  const int middle = (count - 1) / 2;
  std::nth_element(bits.begin(), bits.begin() + middle, bits.begin() + count);
  return float_from_bits(bits.at(middle) & kInfinityBits);
}

float value_at(const View& codes, const ScaleMap& scales, std::int64_t line, std::int64_t place) {
  return to_float(*codes.at<E4M3>(0, line, place)) * scales.value(0, line, place);
}

/// Sums the outliers' outer products for a tile. Returns whether the tile's group has any.
bool sum_outliers(const AddOutliersJob& job, const Region& tile, float (*sums)[kTileLength]) {
  bool has_any = false;
  const Interval masks = job.masks_of(tile.batch);
  for (std::int64_t index = masks.begin; index < masks.end; ++index) {
    for (std::uint32_t mask = job.outliers.masks[index]; mask != 0; mask &= mask - 1) {
      const std::int64_t place = index * Outliers::kTokensPerMask + std::countr_zero(mask);
      float b[kTileLength] = {};
      for (int i = 0; i < tile.columns; ++i) {
        b[i] = value_at(job.b, job.b_scales, tile.column + i, place);
      }
      for (int row = 0; row < tile.rows; ++row) {
        const float a =
            value_at(job.a, job.a_scales, tile.row + row, place) * job.outliers.excess[place];
        for (int i = 0; i < kTileLength; ++i)
          sums[row][i] = (has_any ? sums[row][i] : 0) + a * b[i];
      }
      has_any = true;
    }
  }
  return has_any;
}

}  // namespace

void find_outliers(const FindOutliersJob& job) {
  const Outliers& outliers = job.outliers;
  std::fill_n(outliers.masks, outliers.tiles * Outliers::kMasksPerTile, 0);
  for (std::int64_t tile = 0; tile < outliers.tiles; ++tile) {
    const Interval tokens = job.tokens_of(tile);
    const float median = median_scale(job.scales, tokens);
    for (std::int64_t token = tokens.begin; token < tokens.end; ++token) {
      const float scale = job.scales.value(0, token, 0);
      const float fold = job.folds[token] = capped_fold(scale, median);
      if (!(fold < scale)) continue;
      const std::int64_t place = tile * kTileLength + (token - tokens.begin);
      outliers.masks[place / Outliers::kTokensPerMask] |= 1U << (place % Outliers::kTokensPerMask);
      outliers.excess[place] = scale / fold - 1;
    }
  }
}

void add_outliers(const AddOutliersJob& job, const Machine& machine) {
  for_each_region({job.out.shape}, machine.threads, [&](const Region& tile) {
    float sums[kTileLength][kTileLength];
    if (!sum_outliers(job, tile, sums)) return;
    const View out = slice(job.out, tile);
    for (int row = 0; row < tile.rows; ++row) {
      float values[kTileLength];
      load_row(machine.kernels, out, row, values);
      for (int i = 0; i < tile.columns; ++i) values[i] += sums[row][i];
      store_row(machine.kernels, values, out, row);
    }
  });
}

}  // namespace octavo::cpu
