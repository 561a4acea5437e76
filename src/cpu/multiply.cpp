// The product. A thread takes a block of the output and walks along K, a step at a time:
//
//   the step of b is decoded once into panels of 16 columns, which stay in the L2 cache;
//   a sliver of 6 rows of a is decoded into L1, and multiplied with each panel in turn.
//
// A sparse a is expanded as it is decoded.
//
// An element's sum runs in the order of K whatever its block, so blocks may follow the threads.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "cpu/epilogue_fusion.h"
#include "cpu/jobs.h"
#include "cpu/pattern.h"
#include "cpu/regions.h"
#include "cpu/runs.h"
#include "cpu/strided.h"

namespace octavo::cpu {
namespace {

// Each code of a is decoded once for this many columns, and each code of b for this many rows.
constexpr int kBlockColumns = 256;
constexpr int kMaxBlockRows = 512 / kSliverRows * kSliverRows;
constexpr int kMinBlockRows = 8 * kSliverRows;
/// The longer side of a block.
constexpr int kMaxLineLength = std::max(kMaxBlockRows, kBlockColumns);
/// Casting an element takes about as long as this many multiply-adds.
constexpr int kProductsPerElement = 16;

static_assert(kBlockColumns % kTileLength == 0 && kTileLength % kPanelColumns == 0,
              "a panel must lie within one block of b's scales");

struct alignas(kCacheLineBytes) Scratch {
  float panels[kBlockColumns / kPanelColumns][kGemmStepLength * kPanelColumns];
  float sliver[kSliverRows][kGemmStepLength];
  float totals[kMaxBlockRows][kBlockColumns];
};

/// The part of K that one step covers.
struct Step {
  std::int64_t start;
  int depth;
};

/// Where the operands of a block of the output lie.
struct Terms {
  std::int64_t a_batch;
  std::int64_t a_row;  ///< for the block's first row
  std::int64_t b_batch;
  std::int64_t k_begin;
  std::int64_t k_end;
  bool is_rest = false;  ///< the result is zero, and no operand is read
};

class BlockProduct {
 public:
  BlockProduct(const GemmJob& job, const Region& block, const Terms& terms, const Kernels& kernels,
               Scratch& scratch)
      : job_(job), block_(block), terms_(terms), kernels_(kernels), scratch_(scratch) {}

  /// `spare` is needed only for a low-rank term.
  void run(Scratch* spare = nullptr) {
    sum();
    if (spare != nullptr) add_low_rank(job_.fusion.low_rank, *spare);
    write_output();
  }

 private:
  void sum() {
    for (int row = 0; row < round_up(block_.rows, kSliverRows); ++row) {
      std::fill_n(scratch_.totals[row], round_up(block_.columns, kPanelColumns), 0.0F);
    }
    if (!terms_.is_rest) {
      add_steps();
      apply_scales_and_bias();
    }
  }

  void add_low_rank(const LowRankTerm& term, Scratch& other) {
    GemmJob factors;
    factors.a = term.a;
    factors.b = term.b;
    BlockProduct(factors, block_, {0, block_.row, 0, 0, factors.depth()}, kernels_, other).sum();
    for (int row = 0; row < block_.rows; ++row) {
      drop_out(term.dropout, {0, block_.row + row, block_.column, 1, block_.columns},
               other.totals[row]);
      for (int i = 0; i < block_.columns; ++i) scratch_.totals[row][i] += other.totals[row][i];
    }
  }

  void add_steps() {
    const std::int64_t end = terms_.k_end;
    for (std::int64_t start = terms_.k_begin; start < end; start += kGemmStepLength) {
      const Step step{start,
                      static_cast<int>(std::min<std::int64_t>(kGemmStepLength, end - start))};
      decode_panels(step);
      for (int row = 0; row < block_.rows; row += kSliverRows) multiply_sliver(row, step);
    }
  }

  void decode_panels(Step step) {
    if (!is_fp8(job_.b.dtype)) return load_panels(step);
    alignas(kCacheLineBytes) std::uint8_t codes[kGemmStepLength * kPanelColumns];
    for (int column = 0; column < block_.columns; column += kPanelColumns) {
      const int width = std::min(kPanelColumns, static_cast<int>(block_.columns) - column);
      if (width < kPanelColumns) std::ranges::fill(codes, 0);
      kernels_.transpose(
          {job_.b.at<std::uint8_t>(terms_.b_batch, block_.column + column, step.start),
           job_.b.strides.row},
          width, step.depth, {codes, kPanelColumns});
      kernels_.load(codes, job_.b.dtype, step.depth * kPanelColumns,
                    scratch_.panels[column / kPanelColumns]);
    }
  }

  /// For 16-bit values, which the kernels can't transpose.
  void load_panels(Step step) {
    for (int column = 0; column < round_up(block_.columns, kPanelColumns); ++column) {
      float values[kGemmStepLength] = {};
      if (column < block_.columns) {
        const Region run{terms_.b_batch, block_.column + column, step.start, 1, step.depth};
        load_row(kernels_, slice(job_.b, run), 0, values);
      }
      float* const panel = scratch_.panels[column / kPanelColumns] + column % kPanelColumns;
      for (std::int64_t k = 0; k < step.depth; ++k) panel[k * kPanelColumns] = values[k];
    }
  }

  void multiply_sliver(int first_row, Step step) {
    // Rows below the block repeat its last row. Their totals are never read.
    float a_scales[kSliverRows];
    for (int i = 0; i < kSliverRows; ++i) {
      const std::int64_t row = a_row(first_row + i);
      decode_row(row, a_row(first_row + kSliverRows + i), step, scratch_.sliver[i]);
      a_scales[i] = job_.a_step_scale.value(terms_.a_batch, row, step.start);
    }

    float scales[kSliverRows];
    for (int column = 0; column < block_.columns; column += kPanelColumns) {
      if (column % kTileLength == 0) {
        const float b_scale =
            job_.b_step_scale.value(terms_.b_batch, block_.column + column, step.start);
        for (int i = 0; i < kSliverRows; ++i) scales[i] = a_scales[i] * b_scale;
      }
      kernels_.multiply({scratch_.sliver[0], scratch_.panels[column / kPanelColumns], step.depth,
                         scales, &scratch_.totals[first_row][column], kBlockColumns});
    }
  }

  void decode_row(std::int64_t row, std::int64_t next_row, Step step, float* values) const {
    Region codes{terms_.a_batch, row, step.start, 1, step.depth};
    if (job_.metadata) {
      const Piece piece{codes, job_.a.shape.rows};
      load_expanded(kernels_, job_.a, job_.metadata, piece, values);
      codes = piece.kept();
    } else {
      kernels_.load(slice(job_.a, codes).data, job_.a.dtype, step.depth, values);
    }
    codes.row = next_row;
    prefetch_row(slice(job_.a, codes), 0);
  }

  std::int64_t a_row(int row_in_block) const {
    return terms_.a_row + std::min<std::int64_t>(row_in_block, block_.rows - 1);
  }

  void apply_scales_and_bias() {
    float column_scales[kBlockColumns];
    for (int i = 0; i < block_.columns; ++i) {
      column_scales[i] = job_.column_scale.value(terms_.b_batch, block_.column + i, 0);
    }
    float bias[kBlockColumns] = {};
    if (job_.bias.data != nullptr) {
      const std::int64_t batch = job_.bias.shape.batches == 1 ? 0 : terms_.b_batch;
      load_row(kernels_, slice(job_.bias, {batch, 0, block_.column, 1, block_.columns}), 0, bias);
    }
    float row_bias[kMaxBlockRows];
    const bool has_row_bias = job_.row_bias.data != nullptr;
    if (has_row_bias) {
      load_row(kernels_, slice(job_.row_bias, {0, 0, block_.row, 1, block_.rows}), 0, row_bias);
    }
    for (int row = 0; row < block_.rows; ++row) {
      if (has_row_bias) std::fill_n(bias, block_.columns, row_bias[row]);
      const float row_scale = job_.row_scale.value(terms_.a_batch, a_row(row), 0);
      float* totals = scratch_.totals[row];
      for (int i = 0; i < block_.columns; ++i) {
        totals[i] = totals[i] * (row_scale * column_scales[i]) + bias[i];
      }
    }
  }

  void write_output() {
    if (job_.fusion) {
      return apply_fusion(job_, block_, scratch_.totals[0], kBlockColumns, kernels_);
    }
    const View out = slice(job_.out, block_);
    if (is_row_major(out)) {
      for (int row = 0; row < block_.rows; ++row) write_line(out, row, scratch_.totals[row]);
      return;
    }
    for (int column = 0; column < block_.columns; ++column) {
      float totals[kMaxLineLength];
      for (int row = 0; row < block_.rows; ++row) totals[row] = scratch_.totals[row][column];
      write_line(out.transposed(), column, totals);
    }
  }

  void write_line(const View& lines, int line, float* totals) const {
    if (job_.adds_to_out) {
      // Storing and loading the totals rounds them first, as on the GPU.
      float held[kMaxLineLength];
      load_row(kernels_, lines, line, held);
      store_row(kernels_, totals, lines, line);
      load_row(kernels_, lines, line, totals);
      for (int i = 0; i < lines.shape.columns; ++i) totals[i] += held[i];
    }
    store_row(kernels_, totals, lines, line);
  }

  const GemmJob& job_;
  const Region block_;
  const Terms terms_;
  const Kernels& kernels_;
  Scratch& scratch_;
};

/// The tallest blocks of even height that keep the workers busy to the end.
Grid choose_blocks(Shape out, int workers) {
  constexpr int kEnoughBlocksEach = 8;
  for (std::int64_t down = ceil_div(out.rows, kMaxBlockRows);; ++down) {
    const Grid blocks{out, round_up(ceil_div(out.rows, down), kSliverRows), kBlockColumns};
    if (blocks.size() % workers == 0 || blocks.size() >= kEnoughBlocksEach * workers ||
        blocks.region_rows <= kMinBlockRows) {
      return blocks;
    }
  }
}

/// The operands of a block, for any job without ragged rows.
Terms terms_of(const GemmJob& job, const Region& block) {
  if (job.ragged == Ragged::none) {
    const std::int64_t b_batch = job.b.shape.batches == 1 ? 0 : block.batch;
    return {block.batch, block.row, b_batch, 0, job.depth()};
  }
  const Group& group = job.groups.by_index[block.batch];
  const std::int64_t k_begin = std::int64_t{group.first_tile} * kGemmStepLength;
  return {0, block.row, 0, k_begin, k_begin + std::int64_t{group.tiles()} * kGemmStepLength};
}

/// A range of output rows, which a row of blocks shares.
struct Band {
  std::int64_t row;
  std::int64_t rows;
  Terms terms;
};

/// Cuts each group of ragged rows, and the rest, into bands of even height.
std::vector<Band> cut_groups(const GemmJob& job, std::int64_t tallest) {
  std::vector<Band> bands;
  for (const Group& group : std::span(job.groups.by_index, job.groups.count + 1)) {
    const std::int64_t rows = group.end - group.begin;
    if (rows == 0) continue;
    const std::int64_t height = round_up(ceil_div(rows, ceil_div(rows, tallest)), kSliverRows);
    const std::int64_t a_row = job.ragged == Ragged::padded_rows
                                   ? std::int64_t{group.first_tile} * kTileLength
                                   : group.begin;
    const std::int64_t b_batch = job.b.shape.batches == 1 ? 0 : group.index;
    const bool is_rest = group.index == job.groups.count;
    for (std::int64_t row = 0; row < rows; row += height) {
      bands.push_back({group.begin + row,
                       std::min(height, rows - row),
                       {0, a_row + row, b_batch, 0, job.depth(), is_rest}});
    }
  }
  return bands;
}

int count_workers(const GemmJob& job, int threads) {
  // A short sliver costs as much as a full one, and each group may end in one.
  Shape padded = job.out.shape;
  padded.rows = round_up(padded.rows, kSliverRows);
  std::int64_t k = job.depth();
  if (job.ragged == Ragged::k) {
    k /= job.groups.count;
  } else {
    padded.rows += std::int64_t{job.groups.count} * kSliverRows;
  }
  return workers_for(padded.elements() * (1 + k / kProductsPerElement), threads);
}

}  // namespace

void multiply(const GemmJob& job, const Machine& machine) {
  const int workers = count_workers(job, machine.threads);
  const auto scratch =
      std::make_unique_for_overwrite<Scratch[]>(job.fusion.low_rank ? 2 * workers : workers);
  const Grid blocks = choose_blocks(job.out.shape, workers);

  if (has_ragged_rows(job.ragged)) {
    const std::vector<Band> bands = cut_groups(job, blocks.region_rows);
    const Shape by_band{1, std::ssize(bands), job.out.shape.columns};
    share_regions({by_band, 1, kBlockColumns}, workers, [&](const Region& cell, int worker) {
      const Band& band = bands[cell.row];
      const Region block{0, band.row, cell.column, band.rows, cell.columns};
      BlockProduct(job, block, band.terms, machine.kernels, scratch[worker]).run();
    });
    return;
  }
  const auto run_block = [&](const Region& block, int worker) {
    BlockProduct(job, block, terms_of(job, block), machine.kernels, scratch[worker])
        .run(job.fusion.low_rank ? &scratch[workers + worker] : nullptr);
  };
  // One group may have all of a ragged K, and its blocks must then still go to every worker.
  share_regions(blocks, workers, run_block, kDrawsPerWorker * std::max(job.groups.count, 1));
}

}  // namespace octavo::cpu
