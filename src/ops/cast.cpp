#include "ops/cast.h"

#include <stdexcept>

#include "plan/gemm_job.h"
#include "plan/layout.h"
#include "plan/row_cast_plan.h"

namespace octavo {
namespace {

/// A group without elements has an amax of 0.
void scale_empty_groups(Call& call, const CastTarget& target) {
  if (!target.scale_is_given && target.out.scale.shape.elements() > 0) {
    call.run(&Backend::fill, target.out.scale, target.rule(0.0F).scale);
  }
}

/// Takes a zeroed amax for each group, followed by `words_after` more zeroed words.
ScaleMap take_zeroed_amax(Call& call, Shape shape, Granularity granularity,
                          std::int64_t words_after = 0) {
  const Shape groups = scale_shape(shape, granularity);
  const View zeroed = call.take_floats({1, 1, groups.elements() + words_after});
  call.run(&Backend::fill, zeroed, 0.0F);
  return ScaleMap::of(View::contiguous(zeroed.data, DType::float32, groups), granularity);
}

/// The form's own, if it keeps its amax.
ScaleMap zeroed_amax_for(Call& call, Shape shape, const CastForm& form) {
  if (!form.amax) return take_zeroed_amax(call, shape, form.granularity);
  call.run(&Backend::fill, View::contiguous(form.amax.data, DType::float32, {1, 1, 1}), 0.0F);
  return form.amax;
}

ScaleMap find_amax(Call& call, const View& x, const CastForm& form) {
  const AmaxJob job{x, form.granularity, zeroed_amax_for(call, x.shape, form)};
  call.run(&Backend::find_amax, job);
  return job.amax;
}

bool has_one_output(const TileCastJob& job) {
  return job.forms.size() == 1 && job.tile_column_sums == nullptr;
}

bool suits_rows(const TileCastJob& job) {
  const CastForm& form = job.forms[0];
  return has_one_output(job) && is_row_major(form.codes) &&
         (form.granularity == Granularity::row || form.granularity == Granularity::tensor);
}

void cast_rows(Call& call, const View& x, const CastForm& form, CounterReset reset,
               const Buckets& buckets = {}) {
  RowCastJob job{x, form, {}, reset, buckets};
  run_row_cast(call, &Backend::cast_rows, job, job, plan_row_cast);
}

/// Whether to cast row tiles by the row kernel. With the few tokens of a decoding step, a square
/// tile would be mostly empty, and only latency counts.
bool suits_short_rows(const TileCastJob& job) {
  const CastForm& form = job.forms[0];
  const auto [batches, rows, columns] = job.x.shape;
  return has_one_output(job) && is_row_major(form.codes) &&
         form.granularity == Granularity::row_tile && !form.fold && batches == 1 &&
         rows <= kFewColumns && columns % kTileLength == 0;
}

/// Views each row as a matrix with one scale tile in each row, and casts that by rows.
void cast_short_rows(Call& call, const TileCastJob& job) {
  const auto cut = [](View view) {
    view.shape = {view.shape.rows, view.shape.columns / kTileLength, kTileLength};
    view.strides = {view.strides.row, view.strides.column * kTileLength, view.strides.column};
    return view;
  };
  CastForm form = job.forms[0];
  form.codes = cut(form.codes);
  form.scales = {form.scales.data, {form.scales.strides.row, form.scales.strides.column, 0}};
  form.granularity = Granularity::row;
  cast_rows(call, cut(job.x), form, job.reset);
}

StripCastJob in_strips(const TileCastJob& job) { return {job.x, job.forms[0], job.reset}; }

bool suits_strips(const TileCastJob& job, int processors) {
  const CastForm& form = job.forms[0];
  return has_one_output(job) && form.source == ScaleSource::local &&
         (form.granularity == Granularity::row || form.granularity == Granularity::column) &&
         in_strips(job).fits(processors);
}

void cast_strips(Call& call, StripCastJob job) {
  CastForm& form = job.form;
  const std::int64_t groups = scale_shape(job.x.shape, form.granularity).elements();
  form.source = ScaleSource::amax;
  form.amax = take_zeroed_amax(call, job.x.shape, form.granularity, job.order().strips());
  job.counters = reinterpret_cast<std::uint32_t*>(form.amax.data + groups);
  call.run(&Backend::cast_strips, job);
}

void cast_tiles(Call& call, TileCastJob job) {
  const CastForm* measured = nullptr;
  for (CastForm& form : job.forms) {
    if (form.source != ScaleSource::local || !spans_tiles(form.granularity)) continue;
    const bool shared = measured != nullptr && measured->granularity == form.granularity;
    form.amax = shared ? measured->amax : find_amax(call, job.x, form);
    form.source = ScaleSource::amax;
    measured = &form;
  }
  call.run(&Backend::cast_tiles, job);
}

}  // namespace

CastForm CastTarget::form() const {
  if (fold && spans_tiles(out.granularity)) {
    throw std::logic_error("octavo: only scales within a tile can take a fold");
  }
  const ScaleSource found = amax_is_given ? ScaleSource::amax : ScaleSource::local;
  return {.codes = out.data,
          .scales = ScaleMap::of(out),
          .granularity = out.granularity,
          .rule = rule,
          .source = scale_is_given ? ScaleSource::given : found,
          .amax = amax,
          .fold = fold,
          .folds_powers_of_two = folds_powers_of_two};
}

CastTarget CastTarget::column_slice(std::int64_t first, std::int64_t count) const {
  const auto from_first = [&](const ScaleMap& map) { return map ? map.at(0, 0, first) : nullptr; };
  CastTarget slice = *this;
  slice.out.data = octavo::column_slice(out.data, first, count);
  slice.out.scale.data = from_first(ScaleMap::of(out));
  slice.out.scale.shape = scale_shape(slice.out.data.shape, out.granularity);
  slice.fold.data = from_first(fold);
  return slice;
}

CastForms CastRequest::forms() const {
  CastForms forms;
  for (const CastTarget& target : targets()) forms.add(target.form());
  return forms;
}

CastRequest CastRequest::column_slice(std::int64_t first, std::int64_t count) const {
  CastRequest slice = *this;
  for (CastTarget& target : std::span(slice.targets_).first(count_)) {
    target = target.column_slice(first, count);
  }
  if (column_sums) slice.column_sums = octavo::column_slice(*column_sums, first, count);
  return slice;
}

bool can_reduce_rows(const Call& call, const RowCastPlan& plan) {
  return plan.blocks_per_row == 1 || call.properties().has_hopper_kernels;
}

void prepare_row_cast(Call& call, RowCastJob& job, RowPlanner plan) {
  const View& x = job.x;
  const bool finds_scales = job.form.source == ScaleSource::local;
  const bool one_pass = finds_scales && job.form.granularity == Granularity::row &&
                        fits_in_cluster(x.shape.columns, x.dtype) &&
                        can_reduce_rows(call, plan(x.shape, x.dtype, true));
  job.plan = plan(x.shape, x.dtype, one_pass);
  if (!finds_scales || one_pass) return;
  job.form.source = ScaleSource::amax;
  job.form.amax = zeroed_amax_for(call, x.shape, job.form);
  job.amax_only = true;
}

void cast_into_buckets(Call& call, const View& x, const CastTarget& target,
                       const Buckets& buckets) {
  const Call::Scope scope(call);
  cast_rows(call, x, target.form(), call.take_counter_reset(), buckets);
}

View take_tile_sums(Call& call, const CastRequest& request, Shape shape) {
  if (!request.column_sums) return {};
  return call.take_floats(scale_shape(request.groups.padded(shape), Granularity::column_tile));
}

void finish_column_sums(Call& call, const CastRequest& request, const View& tile_sums) {
  if (request.column_sums && tile_sums.shape.columns > 0) {
    call.run(&Backend::sum_rows, tile_sums, *request.column_sums, request.groups);
  }
}

void cast(Call& call, const View& x, const CastRequest& request, const int* source_rows) {
  if (request.is_empty()) return;
  const Call::Scope scope(call);
  const View tile_sums = take_tile_sums(call, request, x.shape);

  if (x.shape.elements() == 0) {
    for (const CastTarget& target : request.targets()) scale_empty_groups(call, target);
  } else {
    // Kernels read along rows, so a transposed input is cast as it lies, into transposed outputs.
    // Column sums keep their order of addition, and with it their bits, at the price of strided
    // reads.
    const bool flip = reads_better_transposed(x) && !request.column_sums && !request.groups;
    const TileCastJob job{.x = flip ? x.transposed() : x,
                          .forms = flip ? request.forms().transposed() : request.forms(),
                          .tile_column_sums = static_cast<float*>(tile_sums.data),
                          .reset = call.take_counter_reset(),
                          .groups = request.groups,
                          .source_rows = source_rows,
                          .column_sum_gain = request.column_sum_gain};
    if (job.groups) {
      call.run(&Backend::cast_tiles, job);
    } else if (suits_rows(job)) {
      cast_rows(call, job.x, job.forms[0], job.reset);
    } else if (suits_short_rows(job)) {
      cast_short_rows(call, job);
    } else if (suits_strips(job, call.properties().multiprocessors)) {
      cast_strips(call, in_strips(job));
    } else {
      cast_tiles(call, job);
    }
  }

  finish_column_sums(call, request, tile_sums);
}

}  // namespace octavo
