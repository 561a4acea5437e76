// The inner loops of the CPU back end: all that is written once for each instruction set.
#pragma once

#include <cstdint>

#include "octavo/view.h"

namespace octavo::cpu {

/// The register tile of the GEMM's microkernel, which fills 12 of AVX2's 16 registers.
inline constexpr int kSliverRows = 6;
inline constexpr int kPanelColumns = 16;

/// One factor for each value of a run, or one for them all.
struct Factors {
  const float* data;
  bool uniform;

  constexpr float operator[](int index) const { return data[uniform ? 0 : index]; }
};

/// totals = fma(sliver * panel, scales, totals), with the product summed in the order of K.
struct PatchProduct {
  const float* sliver;  ///< [kSliverRows, kGemmStepLength], of which `depth` columns are read
  const float* panel;   ///< [depth, kPanelColumns]
  int depth;
  const float* scales;  ///< [kSliverRows]
  float* totals;        ///< [kSliverRows, kPanelColumns]
  int totals_stride;
};

/// Rows of FP8 codes, `stride` bytes apart.
struct CodeRows {
  std::uint8_t* data;
  std::int64_t stride;

  constexpr CodeRows from(int row, int column) const {
    return {data + row * stride + column, stride};
  }
};

struct AdamWTile;  // in cpu/kernels/adamw_tile.h

/// The kernels of one instruction set. Runs are contiguous, and aligned only to their element.
/// Every set gives the same bits.
struct Kernels {
  /// `to_float` of any dtype.
  void (*load)(const void* from, DType dtype, int count, float* values);
  /// `from_float` to float32, float16 or bfloat16. A NaN is written as the canonical one.
  void (*store)(const float* values, int count, DType dtype, void* to);
  /// `from_float` of each value times its multiplier, to e4m3 or e5m2.
  void (*encode)(const float* values, Factors multipliers, int count, DType dtype,
                 std::uint8_t* codes);
  /// The largest of `amax` and the values' magnitudes, in the order of `magnitude_bits`.
  float (*amax)(const float* values, int count, float amax);
  /// Raises each of `amaxes` to the magnitude of its own value.
  void (*amax_each)(const float* values, int count, float* amaxes);
  /// `from` has `rows` and `columns`; `to` has them the other way round.
  void (*transpose)(CodeRows from, int rows, int columns, CodeRows to);
  void (*multiply)(const PatchProduct& product);
  void (*step_adamw)(AdamWTile& tile);
};

const Kernels& portable_kernels();

/// Null unless the processor has AVX2, FMA and F16C.
const Kernels* avx2_kernels();

}  // namespace octavo::cpu
