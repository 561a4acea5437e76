// The jobs that prepare a sparse product along tokens.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/jobs.h"
#include "cpu/pattern.h"
#include "cpu/runs.h"
#include "cpu/shared_amax.h"

namespace octavo::cpu {
namespace {

/// How many features are transposed together.
constexpr int kStripFeatures = 64;

/// Loads one token's values, for the features that are the columns of `region`.
void load_token(const FoldedSparse& source, std::int64_t token, const Region& region,
                const Kernels& kernels, float* values) {
  const SparseMatrix& x = source.x;
  const int count = static_cast<int>(region.columns);
  load_expanded(kernels, x.codes, x.metadata, {{0, token, region.column, 1, count}, x.shape.rows},
                values);
  const float factor = x.scales.value(0, token, 0) * source.fold.value(0, token, 0);
  for (int i = 0; i < count; ++i) values[i] *= factor;
  BFloat16 rounded[kSparseStepLength];
  kernels.store(values, count, DType::bfloat16, rounded);
  kernels.load(rounded, DType::bfloat16, count, values);
}

/// Writes a step of a row of `out`, and with the first step its scale.
void store_step(const SparseMatrix& out, const Piece& piece, const Pattern& pattern,
                const float* values, Scaling scaling, const Kernels& kernels) {
  float kept[kStepKept];
  pattern.gather(values, kept);
  kernels.encode(kept, {&scaling.multiplier, true}, kStepKept, DType::e4m3,
                 out.codes.at<std::uint8_t>(0, piece.row, piece.kept().column));
  pattern.store(out.metadata, piece);
  if (piece.column == 0) *out.scales.at(0, piece.row, 0) = scaling.scale;
}

/// Prunes and transposes a tile whose rows are a step of places, and whose columns are features.
void prune_tile(const TokenPruneJob& job, const Region& tile, const Kernels& kernels) {
  // The padding keeps a column from mapping to only a few cache sets.
  float by_feature[kStripFeatures][kSparseStepLength + kCacheLineBytes / sizeof(float)];
  const TokenOrder order(job.source.x.shape.rows);
  for (int place = 0; place < kSparseStepLength; ++place) {
    float values[kStripFeatures] = {};
    const std::int64_t token = order.token_at(tile.row + place);
    if (token >= 0) load_token(job.source, token, tile, kernels, values);
    for (int i = 0; i < tile.columns; ++i) by_feature[i][place] = values[i];
  }

  for (int i = 0; i < tile.columns; ++i) {
    const std::int64_t feature = tile.column + i;
    const Scaling scaling = job.rule(job.amax[feature]);
    const auto store = [&](const SparseMatrix& out, std::int64_t row, const auto& choose) {
      store_step(out, {{0, row, tile.row, 1, kSparseStepLength}, out.shape.rows},
                 choose(by_feature[i], kSparseStepLength, Keep::magnitude), by_feature[i], scaling,
                 kernels);
    };
    store(job.out, feature, Pattern::of_kept);
    const int dense_row = job.row_of_feature[feature];
    if (dense_row >= 0) store(job.remainder, dense_row, Pattern::of_dropped);
  }
}

}  // namespace

void measure_features(const FeatureJob& job, const Machine& machine) {
  const Grid tiles{job.source.x.shape, kTileLength, kSparseStepLength};
  for_each_region(tiles, machine.threads, [&](const Region& tile) {
    float amaxes[kSparseStepLength] = {};
    std::uint32_t non_zeros[kSparseStepLength] = {};
    for (std::int64_t token = tile.row; token < tile.row + tile.rows; ++token) {
      float values[kSparseStepLength];
      load_token(job.source, token, tile, machine.kernels, values);
      machine.kernels.amax_each(values, static_cast<int>(tile.columns), amaxes);
      for (int i = 0; i < tile.columns; ++i) non_zeros[i] += values[i] != 0 ? 1 : 0;
    }
    for (int i = 0; i < tile.columns; ++i) {
      atomic_max(job.amax[tile.column + i], amaxes[i]);
      std::atomic_ref(job.non_zeros[tile.column + i])
          .fetch_add(non_zeros[i], std::memory_order_relaxed);
    }
  });
}

void pick_densest(const DensestJob& job) {
  std::vector<int> features(job.features);
  std::iota(features.begin(), features.end(), 0);
  std::ranges::nth_element(features, features.begin() + job.count, [&](int a, int b) {
    return job.non_zeros[a] != job.non_zeros[b] ? job.non_zeros[a] > job.non_zeros[b] : a < b;
  });
  features.resize(job.count);
  std::ranges::sort(features);
  std::ranges::copy(features, job.feature_of_row);
  std::fill_n(job.row_of_feature, job.features, -1);
  for (int row = 0; row < job.count; ++row) job.row_of_feature[features[row]] = row;
}

void prune_tokens(const TokenPruneJob& job, const Machine& machine) {
  const Shape by_place{1, job.out.shape.columns, job.out.shape.rows};
  for_each_region({by_place, kSparseStepLength, kStripFeatures}, machine.threads,
                  [&](const Region& tile) { prune_tile(job, tile, machine.kernels); });
}

void order_tokens(const View& from, const View& to, const Machine& machine) {
  const TokenOrder order(from.shape.rows);
  for_each_region({to.shape}, machine.threads, [&](const Region& tile) {
    alignas(kCacheLineBytes) std::uint8_t staging[kTileLength * kTileLength] = {};
    const View rows = View::contiguous(staging, from.dtype, {1, tile.rows, tile.columns});
    for (int row = 0; row < tile.rows; ++row) {
      const std::int64_t token = order.token_at(tile.row + row);
      if (token < 0) continue;
      std::memcpy(rows.at<std::uint8_t>(0, row, 0), from.at<std::uint8_t>(0, token, tile.column),
                  tile.columns);
    }
    move_codes(machine.kernels, rows, slice(to, tile));
  });
}

void add_rows(const AddRowsJob& job, const Machine& machine) {
  for_each_region({job.x.shape, 1, kRunLength}, machine.threads, [&](const Region& run) {
    const Region target{0, job.row_of[run.row], run.column, 1, run.columns};
    const Run terms = load_run(machine.kernels, job.x, run);
    Run sums = load_run(machine.kernels, job.out, target);
    for (int i = 0; i < run.columns; ++i) sums[i] += terms[i];
    store_row(machine.kernels, sums.data(), slice(job.out, target), 0);
  });
}

}  // namespace octavo::cpu
