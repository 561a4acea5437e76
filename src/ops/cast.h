// Puts a cast together from a back end's jobs.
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

  CastTarget transposed() const {
    return {out.transposed(), rule, scale_is_given, fold.transposed(), folds_powers_of_two};
  }

  CastForm form() const;
};

/// What is wanted of one input: up to two FP8 forms, and a matrix's column sums.
class CastRequest {
 public:
  CastRequest() = default;
  explicit CastRequest(const CastTarget& target) { add(target); }

  void add(const CastTarget& target) { targets_.at(count_++) = target; }
  std::span<const CastTarget> targets() const { return {targets_.data(), count_}; }
  bool is_empty() const { return count_ == 0 && !column_sums; }

  std::optional<View> column_sums;  ///< with groups, a batch for each
  Groups groups;                    ///< see TileCastJob

 private:
  std::array<CastTarget, 2> targets_;
  std::size_t count_ = 0;
};

using RowPlanner = RowCastPlan (*)(Shape shape, DType dtype, bool in_one_cluster);

/// Gives a job its plan. If it needs a pass for the amax, it is left as that pass.
void prepare_row_cast(Call& call, RowCastJob& job, RowPlanner plan);

/// Runs a job that is, or has as a member, the RowCastJob `rows`.
template <typename Job>
void run_row_cast(Call& call, void (Backend::*run)(const Job&) const, const Job& job,
                  RowCastJob& rows, RowPlanner plan) {
  prepare_row_cast(call, rows, plan);
  if (rows.only_measures) call.run(run, job);
  rows.only_measures = false;
  call.run(run, job);
}

/// Room for the tiles' shares in the column sums of a matrix of that shape, if those are wanted.
View take_tile_sums(Call& call, const CastRequest& request, Shape shape);
void finish_column_sums(Call& call, const CastRequest& request, const View& tile_sums);

/// Takes as few reads of `x` as can be. For `source_rows`, see TileCastJob.
void cast(Call& call, const View& x, const CastRequest& request, const int* source_rows = nullptr);

/// Casts by rows into the codec's buckets. `x` isn't empty, and may have any strides.
void cast_into_buckets(Call& call, const View& x, const CastTarget& target, const Buckets& buckets);

inline void cast(Call& call, const View& x, const CastTarget& target) {
  cast(call, x, CastRequest(target));
}

}  // namespace octavo
