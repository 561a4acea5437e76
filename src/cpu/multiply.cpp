// The product. A thread takes a block of the output and walks along K, a step at a time:
//
//   the step of b is decoded once into panels of 16 columns, which stay in the L2 cache;
//   a sliver of 6 rows of a is decoded into L1, and multiplied with each panel in turn.
//
// An element's sum runs in the order of K whatever its block, so blocks may follow the threads.
#include <algorithm>
#include <cstdint>
#include <memory>

#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/strided.h"

namespace octavo::cpu {
namespace {

// Each code of a is decoded once for this many columns, and each code of b for this many rows.
constexpr int kBlockColumns = 256;
constexpr int kMostBlockRows = 512 / kSliverRows * kSliverRows;
constexpr int kLeastBlockRows = 8 * kSliverRows;
/// Casting an element takes about as long as this many multiply-adds.
constexpr int kProductsPerElement = 16;

static_assert(kBlockColumns % kTileLength == 0 && kTileLength % kPanelColumns == 0,
              "a panel must lie within one block of b's scales");

struct alignas(kCacheLineBytes) Scratch {
  float panels[kBlockColumns / kPanelColumns][kGemmStepLength * kPanelColumns];
  float sliver[kSliverRows][kGemmStepLength];
  float totals[kMostBlockRows][kBlockColumns];
};

/// The part of K that one step covers.
struct Step {
  std::int64_t start;
  int depth;
};

class BlockProduct {
 public:
  BlockProduct(const GemmJob& job, const Region& block, const Kernels& kernels, Scratch& scratch)
      : job_(job),
        block_(block),
        kernels_(kernels),
        scratch_(scratch),
        b_batch_(job.b.shape.batches == 1 ? 0 : block.batch) {}

  void run() {
    for (int row = 0; row < round_up(block_.rows, kSliverRows); ++row) {
      std::fill_n(scratch_.totals[row], round_up(block_.columns, kPanelColumns), 0.0F);
    }
    const std::int64_t k = job_.a.shape.columns;
    for (std::int64_t start = 0; start < k; start += kGemmStepLength) {
      const Step step{start, static_cast<int>(std::min<std::int64_t>(kGemmStepLength, k - start))};
      decode_panels(step);
      for (int row = 0; row < block_.rows; row += kSliverRows) multiply_sliver(row, step);
    }
    write_output();
  }

 private:
  void decode_panels(Step step) {
    alignas(kCacheLineBytes) std::uint8_t codes[kGemmStepLength * kPanelColumns];
    for (int column = 0; column < block_.columns; column += kPanelColumns) {
      const int width = std::min(kPanelColumns, static_cast<int>(block_.columns) - column);
      if (width < kPanelColumns) std::ranges::fill(codes, 0);
      kernels_.transpose({job_.b.at<std::uint8_t>(b_batch_, block_.column + column, step.start),
                          job_.b.strides.row},
                         width, step.depth, {codes, kPanelColumns});
      kernels_.load(codes, job_.b.dtype, step.depth * kPanelColumns,
                    scratch_.panels[column / kPanelColumns]);
    }
  }

  void multiply_sliver(int first_row, Step step) {
    // Rows below the block repeat its last one. Their totals are never read.
    float a_scales[kSliverRows];
    for (int i = 0; i < kSliverRows; ++i) {
      const std::int64_t row = a_row(first_row + i);
      kernels_.load(job_.a.at<std::uint8_t>(block_.batch, row, step.start), job_.a.dtype,
                    step.depth, scratch_.sliver[i]);
      a_scales[i] = job_.a_step_scale.value(block_.batch, row, step.start);
      const std::int64_t next_row = a_row(first_row + kSliverRows + i);
      prefetch_row(slice(job_.a, {block_.batch, next_row, step.start, 1, step.depth}), 0);
    }

    float scales[kSliverRows];
    for (int column = 0; column < block_.columns; column += kPanelColumns) {
      if (column % kTileLength == 0) {
        const float b_scale = job_.b_step_scale.value(b_batch_, block_.column + column, step.start);
        for (int i = 0; i < kSliverRows; ++i) scales[i] = a_scales[i] * b_scale;
      }
      kernels_.multiply({scratch_.sliver[0], scratch_.panels[column / kPanelColumns], step.depth,
                         scales, &scratch_.totals[first_row][column], kBlockColumns});
    }
  }

  std::int64_t a_row(int row_in_block) const {
    return block_.row + std::min<std::int64_t>(row_in_block, block_.rows - 1);
  }

  void write_output() {
    float column_scales[kBlockColumns];
    for (int i = 0; i < block_.columns; ++i) {
      column_scales[i] = job_.column_scale.value(b_batch_, block_.column + i, 0);
    }
    float bias[kBlockColumns] = {};
    if (job_.bias.data != nullptr) {
      load_row(kernels_, slice(job_.bias, {0, 0, block_.column, 1, block_.columns}), 0, bias);
    }
    const View out = slice(job_.out, block_);
    for (int row = 0; row < block_.rows; ++row) {
      const float row_scale = job_.row_scale.value(block_.batch, block_.row + row, 0);
      float* totals = scratch_.totals[row];
      for (int i = 0; i < block_.columns; ++i) {
        totals[i] = totals[i] * (row_scale * column_scales[i]) + bias[i];
      }
      if (job_.adds_to_out) add_held_row(out, row, totals);
      store_row(kernels_, totals, out, row);
    }
  }

  /// Storing and loading the totals rounds them first, as on the GPU.
  void add_held_row(const View& out, int row, float* totals) const {
    float held[kBlockColumns];
    load_row(kernels_, out, row, held);
    store_row(kernels_, totals, out, row);
    load_row(kernels_, out, row, totals);
    for (int i = 0; i < block_.columns; ++i) totals[i] += held[i];
  }

  const GemmJob& job_;
  const Region block_;
  const Kernels& kernels_;
  Scratch& scratch_;
  const std::int64_t b_batch_;
};

/// The tallest blocks of even height that keep the workers busy to the end.
Grid choose_blocks(Shape out, int workers) {
  constexpr int kEnoughBlocksEach = 8;
  for (std::int64_t down = ceil_div(out.rows, kMostBlockRows);; ++down) {
    const Grid blocks{out, round_up(ceil_div(out.rows, down), kSliverRows), kBlockColumns};
    if (blocks.size() % workers == 0 || blocks.size() >= kEnoughBlocksEach * workers ||
        blocks.region_rows <= kLeastBlockRows) {
      return blocks;
    }
  }
}

}  // namespace

void multiply(const GemmJob& job, const Machine& machine) {
  // A short sliver costs as much as a full one.
  Shape padded = job.out.shape;
  padded.rows = round_up(padded.rows, kSliverRows);
  const std::int64_t work = padded.elements() * (1 + job.a.shape.columns / kProductsPerElement);
  const int workers = workers_for(work, machine.threads);
  const auto scratch = std::make_unique_for_overwrite<Scratch[]>(workers);
  share_regions(choose_blocks(job.out.shape, workers), workers,
                [&](const Region& block, int worker) {
                  BlockProduct(job, block, machine.kernels, scratch[worker]).run();
                });
}

}  // namespace octavo::cpu
