// The jobs that work along the rows of a sparse matrix.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/pattern.h"
#include "cpu/runs.h"

namespace octavo::cpu {
namespace {

/// Casts the kept values that `compute(piece, dense, kept)` gives for each step of x. It may be
/// called twice for one step.
template <typename Compute>
void cast_kept(RowCastJob job, const Machine& machine, const Compute& compute) {
  static_assert(kRunLength % kStepKept == 0, "a run must be whole steps");
  const View x = job.x;
  job.x = {nullptr, DType::float32, SparseMatrix::kept_shape(x.shape), {}};
  cast_rows(job, machine, [&](const Region& run, float* kept) {
    for (std::int64_t first = 0; first < run.columns; first += kStepKept) {
      const std::int64_t column = (run.column + first) / kSparseKept * kSparseGroup;
      const auto columns = std::min<std::int64_t>(kSparseStepLength, x.shape.columns - column);
      const Piece piece{{run.batch, run.row, column, 1, columns}, x.shape.rows};
      float dense[kSparseStepLength];
      load_row(machine.kernels, slice(x, piece), 0, dense);
      compute(piece, dense, kept + first);
    }
  });
}

}  // namespace

void count_pruning(const View& x, const PruningCounts& counts, const Machine& machine) {
  if (counts.data == nullptr) return;
  for_each_region({x.shape, 1, x.shape.columns}, machine.threads, [&](const Region& row) {
    std::int64_t non_zeros = 0;
    std::int64_t dropped = 0;
    for_each_run(row.row, row.columns, [&](Region run) {
      run.batch = row.batch;
      Run values = load_run(machine.kernels, x, run);
      const auto end = static_cast<int>(round_up(run.columns, kSparseGroup));
      std::fill(values.begin() + run.columns, values.begin() + end, 0.0F);
      for (int first = 0; first < end; first += kSparseGroup) {
        int in_group = 0;
        for (int i = 0; i < kSparseGroup; ++i) in_group += rectify(values[first + i]) != 0 ? 1 : 0;
        non_zeros += in_group;
        dropped += std::max(in_group - kSparseKept, 0);
      }
    });
    float* pair = counts.data + 2 * (row.batch * x.shape.rows + row.row);
    pair[0] += static_cast<float>(non_zeros);
    pair[1] += static_cast<float>(dropped);
  });
}

void sparsify(const SparsifyJob& job, const Machine& machine) {
  const bool squares = job.activation == SparseActivation::relu2;
  const bool writes = !job.rows.amax_only;
  cast_kept(job.rows, machine, [&](const Piece& piece, float* dense, float* kept) {
    if (squares) std::transform(dense, dense + piece.columns, dense, rectify);
    const Pattern pattern = Pattern::of_kept(dense, piece.columns, job.keep);
    if (writes) pattern.store(job.metadata, piece);
    pattern.gather(dense, kept);
    if (squares) std::for_each_n(kept, piece.kept().columns, [](float& value) { value *= value; });
  });
  if (writes) count_pruning(job.rows.x, job.counts, machine);
}

void cast_sparse_gradient(const SparseGradientJob& job, const Machine& machine) {
  const SparseMatrix& activation = job.activation;
  // A table, because the loop with a square root in it wouldn't be vectorized.
  std::array<float, 256> roots;
  for (int code = 0; code < std::ssize(roots); ++code) {
    roots[code] = std::sqrt(to_float(E4M3{static_cast<std::uint8_t>(code)}));
  }
  cast_kept(job.rows, machine, [&](const Piece& piece, const float* gradient, float* kept) {
    Pattern(activation.metadata, piece).gather(gradient, kept);
    const View codes = slice(activation.codes, piece.kept());
    const float factor = 2.0F * std::sqrt(activation.scales.value(0, piece.row, 0));
    for (int i = 0; i < codes.shape.columns; ++i) {
      const float root = roots[*codes.at<std::uint8_t>(0, 0, i)];
      // Use a mask, because a branch on zero codes would be unpredictable.
      const std::uint32_t mask = root == 0 ? 0U : ~0U;
      kept[i] = float_from_bits(bits_of(kept[i] * root * factor) & mask);
    }
  });
}

void expand(const ExpandJob& job, const Machine& machine) {
  const SparseMatrix& x = job.x;
  visit_float(job.out.dtype, [&]<typename Out>(Out) {
    for_each_region({x.shape, 1, kSparseStepLength}, machine.threads, [&](const Region& step) {
      const Piece piece{step, x.shape.rows};
      const float scale = x.scales.value(step.batch, step.row, 0);
      float kept[kStepKept];
      load_row(machine.kernels, slice(x.codes, piece.kept()), 0, kept);
      std::for_each_n(kept, piece.kept().columns,
                      [&](float& value) { value = real_value<Out>(value, scale); });
      float dense[kSparseStepLength];
      Pattern(x.metadata, piece).scatter(kept, dense);
      store_row(machine.kernels, dense, slice(job.out, step), 0);
    });
  });
}

}  // namespace octavo::cpu
