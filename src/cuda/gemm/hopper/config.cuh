// The compile-time configuration of a GEMM instance, its parameters and its shared memory.
#pragma once

#include <cuda.h>

#include <cstdint>
#include <numeric>

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/hopper/pipeline.cuh"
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
/// The rows of the tile that each consumer warp holds.
inline constexpr int kWarpRows = kGemmTileRows / kConsumerWarps;

/// Scales are loaded for this many steps at a time, so that most steps touch no scale barrier.
inline constexpr int kScaleSteps = 8;

inline constexpr int kProducerRegisters = 40;
inline constexpr int kConsumerRegisters = 232;
static_assert(kProducerRegisters + 2 * kConsumerRegisters <= 504,
              "the consumers would wait for ever for their registers");

inline constexpr int kMaxSharedBytes = 232448;
inline constexpr int kSmallBuffersBytes = 13 * 1024;
static_assert(kGemmStepLength == kSwizzleRowBytes, "a step is one swizzled row of each operand");

inline constexpr int kLowRankStepElements = kGemmStepLength / sizeof(BFloat16);

/// With a sparse `a`, b is loaded in square TMA boxes.
inline constexpr int kSparseBoxBytes = kSwizzleRowBytes * kSwizzleRowBytes;

enum class Variant : std::uint8_t {
  plain,
  sparse,    ///< `a` is 2:4 sparse
  fused,     ///< has an EpilogueFusion, whose code would crowd the other instances' cache
  low_rank,  ///< as `fused`, with a LowRankTerm
};

template <int TileColumns, typename AType, typename BType, Accumulation Mode,
          Variant Kind = Variant::plain>
struct Config {
  using A = AType;
  using B = BType;
  static_assert(Fp8<A> || Mode == Accumulation::fast, "16-bit products need no promotion");
  /// The elements of a row in one step. All that follows the load counts in bytes.
  static constexpr int kStepElements = kGemmStepLength / sizeof(A);
  static constexpr int kTileColumns = TileColumns;
  static constexpr Accumulation kAccumulation = Mode;
  static constexpr bool kHasStepScales = Mode == Accumulation::scaled;

  static constexpr bool kIsSparse = Kind == Variant::sparse;
  static constexpr bool kHasLowRank = Kind == Variant::low_rank;
  static constexpr bool kHasFusion = Kind == Variant::fused || kHasLowRank;
  /// Whether a warpgroup skips a tile in which it has no rows, as at the end of half of all groups.
  /// Without step scales, few rows would have been swapped into the narrowest tile's columns.
  static constexpr bool kSkipsEmptyRows =
      !kIsSparse && (kHasStepScales || TileColumns > kFewColumns);
  /// Whether a step ends by issuing the next one's first piece. All that comes between two steps,
  /// from reading scales to an epilogue, then runs while that piece does.
  static constexpr bool kRunsAhead = !kIsSparse && kHasStepScales;
  static_assert(kSkipsEmptyRows || !kRunsAhead, "a tile without steps must issue no piece");
  /// Whether a tile's first `wgmma` is issued before the epilogue of the tile before it. That takes
  /// registers from the epilogue, so it gains only where that is short: step scales leave it none
  /// to apply. It also delays a product of one wave, as narrow tiles mostly are.
  static constexpr bool kStartsEarly = Kind == Variant::plain && kRunsAhead && TileColumns > 128;
  /// These instances compute the transpose of a layer's output, so the bias goes with the rows.
  static constexpr bool kTakesRowBias = kIsSparse || TileColumns == kFewColumns;
  /// b's scales change every 128 of K.
  static constexpr int kScalesPerStep = step_length(kIsSparse) / kGemmStepLength;

  static constexpr int kABytes = kGemmTileRows * kGemmStepLength;
  static constexpr int kBBytes = kIsSparse ? 2 * kSparseBoxBytes : TileColumns * kGemmStepLength;
  static constexpr int kMetadataPieces = kIsSparse ? kGemmTileRows * kStepMetadataBytes / 16 : 1;
  /// The output is staged in slices whose rows have 128 bytes, with room for a whole 16-bit tile.
  /// Sparse instances get two slices, because the widest needs the other half for its stages.
  static constexpr int kOutputSlices = kIsSparse ? 2 : TileColumns * 2 / kSwizzleRowBytes;
  static constexpr int kSliceBytes = kGemmTileRows * kSwizzleRowBytes;
  /// As many stages as fit beside the output and the scales. For sparse instances, see
  /// sparse_mma.cuh.
  static constexpr int kStages =
      kIsSparse ? 2 + TileColumns / 128
                : (kMaxSharedBytes - kOutputSlices * kSliceBytes - kSmallBuffersBytes) /
                      (kABytes + kBBytes);
  static constexpr int kASlots = kIsSparse ? 3 : kStages;
  /// Whether a sparse step's two stages are halves of K, for the widest `wgmma`, and not halves of
  /// the tile's columns.
  static constexpr bool kStagesSplitK =
      kIsSparse && TileColumns == 256 && Mode == Accumulation::fast;

  static constexpr int kPieces = pieces_of_tile(TileColumns);
  static constexpr int kPieceColumns = TileColumns / kPieces;
  /// This many neighbouring columns always share a scale of b, wherever the tile starts.
  static constexpr int kScaleColumns = std::gcd(TileColumns, kTileLength);
  static constexpr int kColumnScales = TileColumns / kScaleColumns;

  /// A consumer thread's accumulators, in the layout of `wgmma`.
  using Totals = float[TileColumns / 2];
  using PieceSums = float[kPieceColumns / 2];

  /// Calls `function(T{})` with the output's element type. An FP8 tile must fill whole slices.
  template <typename Function>
  static constexpr void visit_output(DType dtype, const Function& function) {
    if constexpr (Kind == Variant::fused && TileColumns % kSwizzleRowBytes == 0) {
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
  GemmJob job;  ///< its `out` is the order's destination, transposed if that is column-major
  TileOrder order;
  int out_rows;  ///< of the order's destination
  int a_box_rows;
  int b_rows;      ///< the rows of b that a step of the narrowest tile loads
  bool has_terms;  ///< whether there is a row scale, a column scale or a bias
  /// Load that operand with the evict-first hint. A weight that streams past a few tokens would
  /// otherwise push them, and this code, out of L2.
  bool reads_a_once;
  bool reads_b_once;
  bool stores_by_tma;
  bool transposes;  ///< `out` was transposed, so a tile is stored in square boxes, each transposed
  int low_rank_steps;
  CUtensorMap low_rank_a_map;
  CUtensorMap low_rank_b_map;
};

/// A consumer warp's scales for one step. Each warp has its own copy of the column scales: ptxas
/// would move a shared copy to uniform registers at once, and so stall on a load that is meant to
/// run ahead.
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
  using ScalePipeline = NamedBarrierPipeline<kScaleSlots, 1, kHandoverThreads>;
  using OutputPipeline = NamedBarrierPipeline<1, ScalePipeline::kNextNumber, kHandoverThreads>;
  /// A sparse `a` and its metadata arrive with a stage. Every consumer thread reads them, so they
  /// are released separately.
  using SparseSlots =
      NamedBarrierRelease<Config::kASlots, OutputPipeline::kNextNumber, kHandoverThreads>;

  struct alignas(16) FusionTerms {
    int rows;  ///< left in the output from the tile's corner on; not positive for a tile below it
    int columns;
    float multiplier;  ///< for an FP8 result
  };

  // Swizzled boxes come first: they need the alignment, and their sizes preserve it.
  std::uint8_t a[Config::kASlots][Config::kABytes];
  std::uint8_t b[kStages][Config::kBBytes];
  std::uint8_t slices[Config::kOutputSlices][Config::kSliceBytes];

  uint4 metadata[Config::kASlots][Config::kMetadataPieces];
  alignas(16) LineTerms column_terms[Config::kTileColumns];
  float row_scales[kGemmTileRows];                              ///< in the order of `paired_row`
  float row_biases[Config::kTakesRowBias ? kGemmTileRows : 2];  ///< in the same order
  Tile tiles[kTileSlots];
  WarpScales step_scales[kScaleSlots][Config::kHasStepScales ? kScaleSteps : 1][kConsumerWarps];

  Pipeline<kStages> operand_pipeline;  ///< guards a and b
  Pipeline<kTileSlots> tile_pipeline;  ///< guards tiles
  ScalePipeline scale_pipeline;        ///< guards step_scales
  /// Full when the scales and the bias have arrived, and the slices are free or hold a residual.
  /// Consumers release it when they have filled the slices, or need more of the residual.
  OutputPipeline output_pipeline;

  FusionTerms fusion_terms;
};

/// A consumer thread has two rows, eight apart. This puts them side by side, for one load.
constexpr int paired_row(int row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }

}  // namespace octavo::cuda::gemm
