#include <algorithm>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/strided.h"
#include "cpu/tile_groups.h"
#include "cpu/tiles.h"

namespace octavo::cpu {
namespace {

struct alignas(kCacheLineBytes) Tile {
  float rows[kTileLength][kTileLength];
};

void clear_padding(const TilePlace& place, Tile& tile) {
  for (std::int64_t row = place.from.rows; row < place.to.rows; ++row) {
    std::fill_n(tile.rows[row], place.to.columns, 0.0F);
  }
}

void load_tile(const TileCastJob& job, const TilePlace& place, const Kernels& kernels, Tile& x) {
  const Region& from = place.from;
  const auto row_of_x = [&](int row) {
    const std::int64_t index = from.row + row;
    return slice(job.x, {from.batch, job.source_rows != nullptr ? job.source_rows[index] : index,
                         from.column, 1, from.columns});
  };
  for (int row = 0; row < from.rows; ++row) {
    if (row + kPrefetchRows < from.rows) prefetch_row(row_of_x(row + kPrefetchRows), 0);
    load_row(kernels, row_of_x(row), 0, x.rows[row]);
  }
  clear_padding(place, x);
}

/// A group may span many tiles. The first of them writes its scale.
bool writes_scales(const ScaleMap& scales, const Region& region) {
  return (region.batch == 0 || scales.strides.batch != 0) &&
         (region.row == 0 || scales.strides.row != 0) &&
         (region.column == 0 || scales.strides.column != 0);
}

/// Applies the fold and marks infinities, into `scratch`. Returns `x` itself if neither is needed.
const Tile& prepare(const CastForm& form, const TilePlace& place, const Tile& x, Tile& scratch) {
  const bool given = form.source == ScaleSource::given;
  if (!given && !form.fold) return x;  // NOLINT(*-const-ref-from-parameter): x is no temporary
  const Region& region = place.factors;
  const TileGroups fold = TileGroups::read(form.fold, region);
  for (int row = 0; row < region.rows; ++row) {
    const float* values = x.rows[row];
    if (given) {
      std::transform(values, values + region.columns, scratch.rows[row], infinity_to_nan);
      values = scratch.rows[row];
    }
    if (form.fold) fold.multiply(row, values, scratch.rows[row]);
  }
  clear_padding(place, scratch);
  return scratch;
}

/// Returns the multipliers, and writes the scales unless they are given.
TileGroups find_multipliers(const CastForm& form, const TilePlace& place, const Tile& values,
                            const Kernels& kernels) {
  if (form.source == ScaleSource::given) {
    TileGroups groups = TileGroups::read(form.scales, place.factors);
    for (int i = 0; i < groups.size(); ++i) groups[i] = 1.0F / groups[i];
    return groups;
  }
  const Region& region = place.to;
  TileGroups groups(form.scales, region);
  if (form.source == ScaleSource::local) {
    for (int row = 0; row < region.rows; ++row) groups.raise(kernels, row, values.rows[row]);
  } else {
    for (int i = 0; i < groups.size(); ++i) groups[i] = groups.entry(form.amax, i);
  }
  const bool writes = writes_scales(form.scales, region);
  for (int i = 0; i < groups.size(); ++i) {
    const Scaling scaling = form.rule(groups[i]);
    groups[i] = scaling.multiplier;
    if (writes) groups.entry(form.scales, i) = scaling.scale;
  }
  return groups;
}

void cast_form(const CastForm& form, const TilePlace& place, const Tile& x,
               const Kernels& kernels) {
  Tile scratch;
  const Tile& values = prepare(form, place, x, scratch);
  const TileGroups multipliers = find_multipliers(form, place, values, kernels);

  const View codes = slice(form.codes, place.to);
  const bool direct = is_row_major(codes);
  alignas(kCacheLineBytes) std::uint8_t staging[kTileLength * kTileLength];
  const View rows = direct ? codes : View{staging, codes.dtype, codes.shape, {0, kTileLength, 1}};
  const auto columns = static_cast<int>(place.to.columns);
  for (int row = 0; row < place.to.rows; ++row) {
    prefetch_row(codes, row + kPrefetchRows);
    auto* line = rows.at<std::uint8_t>(0, row, 0);
    // No scale is given for padding.
    if (form.source == ScaleSource::given && row >= place.from.rows) {
      std::fill_n(line, columns, 0);
    } else {
      kernels.encode(values.rows[row], multipliers.along(row), columns, codes.dtype, line);
    }
  }
  if (!direct) move_codes(kernels, rows, codes);
}

void sum_columns(const TileCastJob& job, const Region& region, const Tile& x) {
  const Shape shape = scale_shape(job.groups.padded(job.x.shape), Granularity::column_tile);
  float sums[kTileLength] = {};
  for (int row = 0; row < region.rows; ++row) {
    for (int i = 0; i < region.columns; ++i) sums[i] += x.rows[row][i];
  }
  for (float& sum : sums) sum *= job.column_sum_gain;
  const View all_sums = View::contiguous(job.tile_column_sums, DType::float32, shape);
  std::copy_n(sums, region.columns,
              all_sums.at<float>(region.batch, region.row / kTileLength, region.column));
}

}  // namespace

void cast_tiles(const TileCastJob& job, const Machine& machine) {
  if (reads_better_transposed(job.x) && job.tile_column_sums == nullptr && !job.groups) {
    TileCastJob transposed = job;
    transposed.x = job.x.transposed();
    transposed.forms = job.forms.transposed();
    return cast_tiles(transposed, machine);
  }
  for_each_tile(job.x.shape, job.groups, machine.threads, [&](const TilePlace& place) {
    Tile x;
    load_tile(job, place, machine.kernels, x);
    for (const CastForm& form : job.forms) cast_form(form, place, x, machine.kernels);
    if (job.tile_column_sums != nullptr) sum_columns(job, place.to, x);
  });
}

}  // namespace octavo::cpu
