// The jobs that build and expand 2:4 sparse matrices. No job's input is empty.
#pragma once

#include <cstdint>

#include "plan/cast_jobs.h"
#include "plan/sparse_matrix.h"

namespace octavo {

/// For each row, its number of non-zeros and how many of those 2:4 pruning drops: contiguous [rows,
/// 2]. A job adds to the counts, which are small enough for floats to be exact.
struct PruningCounts {
  float* data = nullptr;
};

/// Prunes to 2:4 and casts the kept values by rows, into a form of the kept shape. Under `relu2`, x
/// is rectified before it is ranked and counted, and squared in float32 afterwards. A kept infinity
/// becomes NaN.
struct SparsifyJob {
  RowCastJob rows;  ///< without buckets, and with a plan from `plan_sparse_rows`
  SparseActivation activation = SparseActivation::identity;
  Keep keep = Keep::magnitude;
  Metadata metadata;
  PruningCounts counts;  ///< optional, and only under `relu2`
};

/// The gradient of a squared ReLU's input, in the places of its sparse output a:
///
///   (gradient * sqrt(a's code)) * (2 * sqrt(a's scale)), or 0 where a's code is 0
///
/// The GPU's square root is approximate, so its bits may differ from the CPU's.
struct SparseGradientJob {
  /// `x` is the gradient: one matrix, whose aligned rows can be read up to a multiple of 16
  /// columns. The form is as a SparsifyJob's, and shares a's metadata.
  RowCastJob rows;
  SparseMatrix activation;
};

/// `out` is row-major, with `real_value`s in the kept places and zeros elsewhere.
struct ExpandJob {
  SparseMatrix x;
  View out;
};

/// One matrix of [tokens, features] that stands for bfloat16(code * (scale * fold)), where the
/// scale and the fold of each token are powers of two, or NaN. Its rows of codes can be read up to
/// a multiple of 8. A token with a NaN scale or fold is NaN in all features.
struct FoldedSparse {
  SparseMatrix x;
  ScaleMap fold;  ///< by row
};

/// Finds each feature's amax, and how many of its values aren't zero. Both arrays start as zeros.
struct FeatureJob {
  FoldedSparse source;
  float* amax = nullptr;
  std::uint32_t* non_zeros = nullptr;
};

/// Picks the `count` features with the most non-zeros, of which the lower index wins a tie.
struct DensestJob {
  const std::uint32_t* non_zeros = nullptr;
  int features = 0;
  int count = 0;                  ///< 1 or more
  int* feature_of_row = nullptr;  ///< `count` entries, rising
  int* row_of_feature = nullptr;  ///< the inverse, and negative for all other features
};

/// Transposes the source, with its tokens in a TokenOrder, and keeps the two largest magnitudes of
/// each four. What that drops of a densest feature is 2:4 sparse too, and goes to its row of
/// `remainder`, with the same scale. So their sum is the whole feature.
struct TokenPruneJob {
  FoldedSparse source;
  const float* amax = nullptr;
  ScaleRule rule;
  const int* row_of_feature = nullptr;
  SparseMatrix out;        ///< [features, places]
  SparseMatrix remainder;  ///< [densest features, places]
};

/// out[row_of[i]] += x[i], in float32, and rounded to out's dtype. `row_of` has no duplicates.
struct AddRowsJob {
  View x;  ///< float32, and row-major if `out` is; else both are column-major
  const int* row_of = nullptr;
  View out;
};

}  // namespace octavo
