// Picks and runs the jobs that make up a cast.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>

#include "ops/call.h"

namespace octavo {

/// Whether a group can reach beyond one tile of 128 x 128.
constexpr bool spans_tiles(Granularity granularity) {
  return granularity == Granularity::tensor || granularity == Granularity::row ||
         granularity == Granularity::column;
}

struct CastTarget {
  QuantizedView out;  ///< of the input's shape; its data is row-major or column-major
  ScaleRule rule;
  bool scale_is_given = false;
  ScaleMap fold = {};  ///< see CastForm
  bool folds_powers_of_two = true;
  /// Optional, for one scale of the whole tensor: where its amax is written, or else read. That
  /// repeats a cast exactly, whereas 1 / scale isn't always the first multiplier.
  ScaleMap amax = {};
  bool amax_is_given = false;

  CastTarget transposed() const {
    return {out.transposed(),    rule, scale_is_given, fold.transposed(),
            folds_powers_of_two, amax, amax_is_given};
  }

  /// The target for `count` of the input's columns, from `first` on, which must start a tile. It
  /// must be scaled within tiles.
  CastTarget column_slice(std::int64_t first, std::int64_t count) const;

  CastForm form() const;
};

/// The outputs wanted from one input: up to two FP8 forms, and a matrix's column sums.
class CastRequest {
 public:
  CastRequest() = default;
  explicit CastRequest(const CastTarget& target) { add(target); }

  void add(const CastTarget& target) { targets_.at(count_++) = target; }
  std::span<const CastTarget> targets() const { return {targets_.data(), count_}; }
  bool is_empty() const { return count_ == 0 && !column_sums; }
  CastForms forms() const;

  /// As `CastTarget::column_slice`.
  CastRequest column_slice(std::int64_t first, std::int64_t count) const;

  std::optional<View> column_sums;  ///< with groups, a batch for each
  float column_sum_gain = 1;        ///< not for a GatedGradientJob
  Groups groups;                    ///< see TileCastJob

 private:
  std::array<CastTarget, 2> targets_;
  std::size_t count_ = 0;
};

/// Whether a row's blocks can find its amax in one pass. More than one have to form a cluster.
bool can_reduce_rows(const Call& call, const RowCastPlan& plan);

using RowPlanner = RowCastPlan (*)(Shape shape, DType dtype, bool in_one_cluster);

/// Plans a row cast. If it needs a separate amax pass, `job` is left set up as that pass.
void prepare_row_cast(Call& call, RowCastJob& job, RowPlanner plan);

/// Runs a row cast, after its amax pass if it needs one. `rows` is `job` itself, or a member of it.
template <typename Job>
void run_row_cast(Call& call, void (Backend::*run)(const Job&) const, const Job& job,
                  RowCastJob& rows, RowPlanner plan) {
  prepare_row_cast(call, rows, plan);
  if (rows.amax_only) call.run(run, job);
  rows.amax_only = false;
  call.run(run, job);
}

/// Takes workspace for each tile's partial column sums, if the request wants column sums.
View take_tile_sums(Call& call, const CastRequest& request, Shape shape);
void finish_column_sums(Call& call, const CastRequest& request, const View& tile_sums);

/// Makes the requested outputs in the fewest reads of `x`. For `source_rows`, see TileCastJob.
void cast(Call& call, const View& x, const CastRequest& request, const int* source_rows = nullptr);

/// Casts by rows into the codec's buckets. `x` isn't empty, and may have any strides.
void cast_into_buckets(Call& call, const View& x, const CastTarget& target, const Buckets& buckets);

inline void cast(Call& call, const View& x, const CastTarget& target) {
  cast(call, x, CastRequest(target));
}

}  // namespace octavo
