// The kernels in plain C++, straight from the scalar rules.
#include <algorithm>
#include <cmath>

#include "cpu/kernels/adamw_tile.h"
#include "cpu/kernels/kernels.h"
#include "numerics/formats.h"
#include "plan/gemm_job.h"

namespace octavo::cpu {
namespace {

void load(const void* from, DType dtype, int count, float* values) {
  const auto convert = [&]<typename T>(T) {
    for (int i = 0; i < count; ++i) values[i] = to_float(static_cast<const T*>(from)[i]);
  };
  visit_dtype(dtype, convert);
}

void store(const float* values, int count, DType dtype, void* to) {
  visit_float(dtype, [&]<typename T>(T) {
    for (int i = 0; i < count; ++i) {
      static_cast<T*>(to)[i] = from_float<T>(is_nan(values[i]) ? canonical_nan() : values[i]);
    }
  });
}

void encode(const float* values, Factors multipliers, int count, DType dtype, std::uint8_t* codes) {
  visit_fp8(dtype, [&]<typename T>(T) {
    for (int i = 0; i < count; ++i) codes[i] = from_float<T>(values[i] * multipliers[i]).bits;
  });
}

float amax(const float* values, int count, float initial) {
  std::uint32_t largest = bits_of(initial);
  for (int i = 0; i < count; ++i) largest = std::max(largest, magnitude_bits(values[i]));
  return float_from_bits(largest);
}

void amax_each(const float* values, int count, float* amaxes) {
  for (int i = 0; i < count; ++i) amaxes[i] = amax(values + i, 1, amaxes[i]);
}

void transpose(CodeRows from, int rows, int columns, CodeRows to) {
  for (int column = 0; column < columns; ++column) {
    for (int row = 0; row < rows; ++row) *to.from(column, row).data = *from.from(row, column).data;
  }
}

void multiply(const PatchProduct& product) {
  for (int row = 0; row < kSliverRows; ++row) {
    float sums[kPanelColumns] = {};
    for (int k = 0; k < product.depth; ++k) {
      const float a = product.sliver[row * kGemmStepLength + k];
      const float* b = product.panel + k * kPanelColumns;
      // A product of two FP8 values is exact in float32, so this rounds as a fused one would.
#pragma omp simd
      for (int column = 0; column < kPanelColumns; ++column) sums[column] += a * b[column];
    }
    float* totals = product.totals + row * product.totals_stride;
    for (int column = 0; column < kPanelColumns; ++column) {
      totals[column] = std::fma(sums[column], product.scales[row], totals[column]);
    }
  }
}

void step_adamw(AdamWTile& tile) { tile.step(); }

}  // namespace

const Kernels& portable_kernels() {
  static constexpr Kernels kKernels{load,      store,     encode,   amax,
                                    amax_each, transpose, multiply, step_adamw};
  return kKernels;
}

}  // namespace octavo::cpu
