// What distinguishes one instance of the GEMM from another, and all that follows from it.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>

#include "cuda/gemm/ring.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "numerics/formats.h"
#include "plan/gemm_job.h"
#include "plan/swizzle.h"
#include "plan/tile_order.h"

namespace octavo::cuda::gemm {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kProducerWarps = kWarpgroupWarps;
inline constexpr int kConsumerWarps = kGemmTileRows / ptx::kWgmmaRows * kWarpgroupWarps;
inline constexpr int kThreads = (kProducerWarps + kConsumerWarps) * kWarpThreads;
inline constexpr int kConsumerThreads = kConsumerWarps * kWarpThreads;
/// Of the tile, for each consumer warp.
inline constexpr int kWarpRows = kGemmTileRows / kConsumerWarps;

/// Scales travel for this many steps at a time, which keeps their barriers out of most steps.
inline constexpr int kScaleSteps = 8;

inline constexpr int kProducerRegisters = 40;
inline constexpr int kConsumerRegisters = 232;
static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 504,
              "the consumers would wait for ever for their registers");

inline constexpr int kMaxSharedBytes = 232448;
static_assert(kGemmStepLength == kSwizzleRowBytes, "a step is one swizzled row of each operand");

template <int TileColumns, Fp8 AType, Fp8 BType, Accumulation Mode>
struct Config {
  using A = AType;
  using B = BType;
  static constexpr int kTileColumns = TileColumns;
  static constexpr Accumulation kAccumulation = Mode;
  static constexpr bool kHasStepScales = Mode == Accumulation::scaled;

  static constexpr int kABytes = kGemmTileRows * kGemmStepLength;
  static constexpr int kBBytes = TileColumns * kGemmStepLength;
  /// A consumer warp has room for its rows of a whole 16-bit tile, in slices of 128 bytes.
  static constexpr int kOutputSlices = TileColumns * 2 / kSwizzleRowBytes;
  /// As many as fit beside that.
  static constexpr int kStages = TileColumns == 256 ? 3 : TileColumns == 128 ? 5 : 8;

  /// Promotion takes a second set of sums, and there are registers for 128 columns of those.
  static constexpr int kPieceColumns = std::min(TileColumns, kTileLength);
  static constexpr int kPieces = TileColumns / kPieceColumns;
};

/// A block's share of the output, and how many steps along K it takes.
struct alignas(16) Tile {
  TileOrigin origin;
  int steps;

  static constexpr Tile none() { return {{}, -1}; }
  constexpr bool exists() const { return steps >= 0; }
};

struct Parameters {
  CUtensorMap a_map;
  CUtensorMap b_map;
  CUtensorMap out_map;
  GemmJob job;
  DenseTileOrder order;
  int steps;
  bool stores_by_tma;
};

template <typename Config>
struct SharedMemory {
  static constexpr int kStages = Config::kStages;
  static constexpr int kTileSlots = 2;
  static constexpr int kScaleSlots = 2;

  struct StepScales {
    float rows[Config::kHasStepScales ? kGemmTileRows : 1];
    float pieces[Config::kPieces];
  };

  struct ColumnTerms {
    float scale;
    float bias;
  };

  // Swizzled boxes come first, because their sizes keep the alignment.
  std::uint8_t a[kStages][Config::kABytes];
  std::uint8_t b[kStages][Config::kBBytes];
  std::uint8_t slices[kConsumerWarps][Config::kOutputSlices][kWarpRows * kSwizzleRowBytes];

  alignas(16) ColumnTerms column_terms[Config::kTileColumns];
  float row_scales[kGemmTileRows];
  Tile tiles[kTileSlots];
  StepScales step_scales[kScaleSlots][kScaleSteps];

  Ring<kStages> stage_ring;      ///< guards a and b
  Ring<kScaleSlots> scale_ring;  ///< guards step_scales
  Ring<1> terms_ring;            ///< guards column_terms and row_scales
  Ring<kTileSlots> tile_ring;    ///< guards tiles
};

}  // namespace octavo::cuda::gemm
