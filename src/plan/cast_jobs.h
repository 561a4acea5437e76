// The jobs that quantizers are made of. No job's input is empty.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "numerics/scale_rule.h"
#include "octavo/quantized.h"
#include "plan/buckets.h"
#include "plan/cast_order.h"
#include "plan/groups.h"
#include "plan/scale_map.h"

namespace octavo {

enum class ScaleSource : std::uint8_t {
  local,  ///< the job sees whole groups: it finds each amax, and writes the scales
  amax,   ///< an AmaxJob has found each amax; the job writes the scales
  given,  ///< the job reads the scales, and gives an infinite input a NaN code
};

/// One FP8 form (a quantized copy) of a job's input x: code = fp8((x * fold) * multiplier).
struct CastForm {
  View codes;  ///< x's shape; row-major, or else column-major
  ScaleMap scales;
  Granularity granularity = Granularity::row;
  ScaleRule rule;
  ScaleSource source = ScaleSource::local;
  ScaleMap amax;  ///< for ScaleSource::amax
  /// Another operand's scales, multiplied into x before the cast: one for each column with row
  /// tiles, and one for each row with column tiles.
  ScaleMap fold;
  /// Whether every fold is a power of two or NaN, which lets the GPU find the amax faster.
  bool folds_powers_of_two = true;

  constexpr CastForm transposed() const {
    return {codes.transposed(),
            scales.transposed(),
            octavo::transposed(granularity),
            rule,
            source,
            amax.transposed(),
            fold.transposed(),
            folds_powers_of_two};
  }
};

/// The forms that a job makes from one read: none, one or two.
class CastForms {
 public:
  CastForms() = default;
  constexpr CastForms(std::initializer_list<CastForm> forms) {
    for (const CastForm& form : forms) add(form);
  }

  constexpr CastForm& add(const CastForm& form) { return forms_.at(size_++) = form; }

  constexpr std::size_t size() const { return size_; }
  constexpr bool empty() const { return size_ == 0; }
  constexpr CastForm& operator[](std::size_t i) { return forms_[i]; }
  constexpr const CastForm& operator[](std::size_t i) const { return forms_[i]; }
  constexpr CastForm* begin() { return forms_.data(); }
  constexpr CastForm* end() { return begin() + size_; }
  constexpr const CastForm* begin() const { return forms_.data(); }
  constexpr const CastForm* end() const { return begin() + size_; }

  constexpr CastForms transposed() const {
    CastForms result;
    for (const CastForm& form : *this) result.add(form.transposed());
    return result;
  }

 private:
  std::array<CastForm, 2> forms_;
  std::size_t size_ = 0;
};

/// Tile counters that a cast also zeroes, which saves the next GEMM a launch.
struct CounterReset {
  std::uint32_t* counters = nullptr;
  int count = 0;
};

/// Raises each entry of `amax`, which starts as zero, to the largest magnitude of its group. NaN
/// counts as the largest.
struct AmaxJob {
  View x;
  Granularity granularity = Granularity::tensor;  ///< tensor, row or column
  ScaleMap amax;
};

/// How the GPU spreads a row over threads, each of which keeps its chunks in registers.
struct RowCastPlan {
  int threads_per_row = 0;  ///< in one block: a power of two up to 32, or a multiple of 32
  int chunks_per_thread = 0;
  int rows_per_block = 0;
  /// If the scales are local, a row's blocks form one cluster.
  std::int64_t blocks_per_row = 1;
};

/// Casts along rows. The form is row-major, has no fold, and is scaled by row or, unless it is
/// local, by tensor.
struct RowCastJob {
  View x;
  CastForm form;
  RowCastPlan plan;
  CounterReset reset;
  Buckets buckets = {};
  /// Only do an AmaxJob's work, into `form.amax`, and write no codes.
  bool amax_only = false;
};

/// Reads each 128 x 128 tile of x once, and makes up to two forms and the column sums from it.
/// A local form is scaled by row tile, column tile or block. Two forms have one dtype, and
/// are both scaled by tensor, or the first along rows and the second along columns or by block.
struct TileCastJob {
  View x;
  CastForms forms;
  /// If set, receives each tile's column sums: contiguous [batches, ceil(rows / 128), columns].
  float* tile_column_sums = nullptr;
  CounterReset reset;
  /// If set, the job walks the groups' tiles and skips rows in no group. Its outputs are then
  /// padded, as if x held zeros there. Folds and given scales are indexed by unpadded row, with the
  /// group as their batch. The forms are in e4m3, with scales that are given or within a tile.
  Groups groups = {};
  /// With groups, an optional gather: row r is row `source_rows[r]` of x. x must then be laid out
  /// as plan/fused_jobs.h requires.
  const int* source_rows = nullptr;
  float column_sum_gain = 1;  ///< multiplies the column sums
};

/// Finds the amax of each row or column, and casts by it, from one read of x.
struct StripCastJob {
  View x;
  CastForm form;  ///< without a fold; its source is `amax`, which starts as zero
  CounterReset reset;
  /// Zeroed counters, one for each strip, at which its blocks wait for each other on the GPU.
  std::uint32_t* counters = nullptr;

  constexpr PairOrder order() const { return {x.shape, form.granularity}; }

  /// Whether all blocks of a strip run at once, even with one on each multiprocessor and a quarter
  /// of those busy. Otherwise they would wait in vain, which is slow.
  constexpr bool fits(int multiprocessors) const {
    return order().strip_blocks() <= static_cast<std::uint32_t>(multiprocessors * 3 / 4);
  }
};

}  // namespace octavo
