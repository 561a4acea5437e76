// What distinguishes one instance of the GEMM from another, and all that follows from it.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <numeric>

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
inline constexpr int kSmallBuffersBytes = 13 * 1024;
static_assert(kGemmStepLength == kSwizzleRowBytes, "a step is one swizzled row of each operand");

/// With a sparse `a`, b travels in square boxes.
inline constexpr int kSparseBoxBytes = kSwizzleRowBytes * kSwizzleRowBytes;

/// A thread holds two neighbouring columns of each eight, in two rows eight apart.
inline constexpr int kGroupColumns = 8;
inline constexpr int kGroupSums = 4;

enum class Variant : std::uint8_t {
  plain,
  sparse,     ///< `a` is 2:4 sparse
  finishing,  ///< the job has a `finish`, whose code would crowd the other instances' cache
};

template <int TileColumns, Fp8 AType, Fp8 BType, Accumulation Mode, Variant Kind = Variant::plain>
struct Config {
  using A = AType;
  using B = BType;
  static constexpr int kTileColumns = TileColumns;
  static constexpr Accumulation kAccumulation = Mode;
  static constexpr bool kHasStepScales = Mode == Accumulation::scaled;

  static constexpr bool kIsSparse = Kind == Variant::sparse;
  static constexpr bool kFinishes = Kind == Variant::finishing;
  /// These compute the transpose of a layer's output, whose bias then goes with the rows.
  static constexpr bool kTakesRowBias = kIsSparse || TileColumns == kFewColumns;
  /// b's scales change every 128 of K.
  static constexpr int kScalesPerStep = step_length(kIsSparse) / kGemmStepLength;

  static constexpr int kABytes = kGemmTileRows * kGemmStepLength;
  static constexpr int kBBytes = kIsSparse ? 2 * kSparseBoxBytes : TileColumns * kGemmStepLength;
  static constexpr int kMetadataPieces = kIsSparse ? kGemmTileRows * kStepMetadataBytes / 16 : 1;
  /// There is room for a whole 16-bit tile on its way out, in slices whose rows have 128 bytes. The
  /// widest sparse one needs half of that for its stages.
  static constexpr int kOutputSlices = kIsSparse ? 2 : TileColumns * 2 / kSwizzleRowBytes;
  static constexpr int kSliceBytes = kGemmTileRows * kSwizzleRowBytes;
  /// As many as fit beside that and the scales. For the sparse ones, see sparse_sum.cuh.
  static constexpr int kStages =
      kIsSparse ? 2 + TileColumns / 128
                : (kMaxSharedBytes - kOutputSlices * kSliceBytes - kSmallBuffersBytes) /
                      (kABytes + kBBytes);
  static constexpr int kASlots = kIsSparse ? 3 : kStages;
  /// Whether a sparse step's two stages are halves of K, for the widest `wgmma`, and not pieces.
  static constexpr bool kStagesSplitK =
      kIsSparse && TileColumns == 256 && Mode == Accumulation::fast;

  static constexpr int kPieces = pieces_of_tile(TileColumns);
  static constexpr int kPieceColumns = TileColumns / kPieces;
  /// So many neighbouring columns lie in one block of b's scales, wherever the tile starts.
  static constexpr int kScaleColumns = std::gcd(TileColumns, kTileLength);
  static constexpr int kColumnScales = TileColumns / kScaleColumns;

  /// A consumer thread's share of the tile, in the layout of `wgmma`.
  using Totals = float[TileColumns / 2];
  using PieceSums = float[kPieceColumns / 2];

  /// Calls `function(T{})` with the output's element type.
  template <typename Function>
  static constexpr void visit_output(DType dtype, const Function& function) {
    if constexpr (kFinishes) {
      visit_dtype(dtype, function);
    } else {
      visit_float(dtype, function);
    }
  }
};

struct Parameters {
  CUtensorMap a_map;
  CUtensorMap b_map;
  CUtensorMap out_map;
  CUtensorMap residual_map;
  GemmJob job;  ///< its `out` is the order's destination, turned to be row-major
  TileOrder order;
  int a_box_rows;
  int b_rows;      ///< that a step of the narrowest tile fetches
  bool has_terms;  ///< a row scale, a column scale or a bias
  /// A weight that streams past a few tokens would otherwise push them, and this code, out of L2.
  bool reads_a_once;
  bool reads_b_once;
  bool stores_by_tma;
  bool transposes;  ///< `out` was turned, so a tile leaves in square boxes, each transposed
};

/// A consumer warp's scales for one step. With one copy of the columns' for all warps, ptxas would
/// move them to uniform registers at once, and so wait for a load that is meant to run ahead.
struct alignas(16) WarpScales {
  float rows[kWarpRows];  ///< in the order of `paired_row`
  float columns[kWarpThreads / kConsumerWarps];
};

template <typename Config>
struct SharedMemory {
  static constexpr int kStages = Config::kStages;
  static constexpr int kTileSlots = 2;
  static constexpr int kScaleSlots = 2;
  static constexpr int kHandoverThreads = kConsumerThreads + kWarpThreads;
  using ScaleRing = WideRing<kScaleSlots, 1, kHandoverThreads>;
  using OutputRing = WideRing<1, ScaleRing::kNextNumber, kHandoverThreads>;
  /// A sparse `a` and its metadata land with a stage, but every consumer thread reads them.
  using SparseSlots = WideRelease<Config::kASlots, OutputRing::kNextNumber, kHandoverThreads>;

  struct ColumnTerms {
    float scale;
    float bias;
  };

  struct alignas(16) FinishTerms {
    int rows;  ///< of the output, from the tile's corner on; not positive for a tile below it
    int columns;
    float multiplier;  ///< for an FP8 result
  };

  // Swizzled boxes come first, because their sizes keep the alignment.
  std::uint8_t a[Config::kASlots][Config::kABytes];
  std::uint8_t b[kStages][Config::kBBytes];
  std::uint8_t slices[Config::kOutputSlices][Config::kSliceBytes];

  uint4 metadata[Config::kASlots][Config::kMetadataPieces];
  alignas(16) ColumnTerms column_terms[Config::kTileColumns];
  float row_scales[kGemmTileRows];                              ///< in the order of `paired_row`
  float row_biases[Config::kTakesRowBias ? kGemmTileRows : 2];  ///< the same
  Tile tiles[kTileSlots];
  WarpScales step_scales[kScaleSlots][Config::kHasStepScales ? kScaleSteps : 1][kConsumerWarps];

  Ring<kStages> stage_ring;    ///< guards a and b
  Ring<kTileSlots> tile_ring;  ///< guards tiles
  ScaleRing scale_ring;        ///< guards step_scales
  /// Full when the terms have come and the slices have left, or hold a residual. Released with new
  /// slices, or for more of the residual.
  OutputRing output_ring;

  FinishTerms finish_terms;
};

/// A consumer thread has two rows, eight apart. This puts them side by side, for one load.
constexpr int paired_row(int row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }

}  // namespace octavo::cuda::gemm
