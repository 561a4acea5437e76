#include "ops/cast.h"

#include "plan/layout.h"
#include "plan/row_cast_plan.h"

namespace octavo {
namespace {

CastForm form_of(const CastTarget& target) {
  return {.codes = target.out.data,
          .scales = ScaleMap::of(target.out),
          .granularity = target.out.granularity,
          .rule = target.rule,
          .source = target.scale_is_given ? ScaleSource::given : ScaleSource::local,
          .amax = {},
          .fold = target.fold};
}

bool spans_tiles(Granularity granularity) {
  return granularity == Granularity::tensor || granularity == Granularity::row ||
         granularity == Granularity::column;
}

/// A group without elements has an amax of 0.
void scale_empty_groups(Call& call, const CastTarget& target) {
  if (!target.scale_is_given && target.out.scale.shape.elements() > 0) {
    call.run(&Backend::fill, target.out.scale, target.rule(0.0F).scale);
  }
}

ScaleMap find_amax(Call& call, const View& x, Granularity granularity) {
  const View amax = call.take_floats(scale_shape(x.shape, granularity));
  const AmaxJob job{x, granularity, ScaleMap::of(amax, granularity)};
  call.run(&Backend::fill, amax, 0.0F);
  call.run(&Backend::find_amax, job);
  return job.amax;
}

bool try_cast_rows(Call& call, const TileCastJob& job) {
  const CastForm& form = job.forms[0];
  if (job.form_count != 1 || job.tile_column_sums != nullptr ||
      form.granularity != Granularity::row || form.source != ScaleSource::local ||
      !is_row_major(form.codes)) {
    return false;
  }
  const std::optional<RowCastPlan> plan = plan_row_cast(job.x.shape.columns, job.x.dtype);
  if (plan) call.run(&Backend::cast_rows, RowCastJob{job.x, form, *plan, job.reset});
  return plan.has_value();
}

void cast_tiles(Call& call, TileCastJob job) {
  const CastForm* measured = nullptr;
  for (CastForm& form : std::span(job.forms.data(), job.form_count)) {
    if (form.source != ScaleSource::local || !spans_tiles(form.granularity)) continue;
    const bool shared = measured != nullptr && measured->granularity == form.granularity;
    form.amax = shared ? measured->amax : find_amax(call, job.x, form.granularity);
    form.source = ScaleSource::amax;
    measured = &form;
  }
  call.run(&Backend::cast_tiles, job);
}

}  // namespace

void cast(Call& call, const View& x, std::span<const CastTarget> targets,
          const std::optional<View>& column_sums) {
  const Call::Scope scope(call);
  View tile_sums;
  if (column_sums) tile_sums = call.take_floats(scale_shape(x.shape, Granularity::column_tile));

  if (x.shape.elements() == 0) {
    for (const CastTarget& target : targets) scale_empty_groups(call, target);
  } else {
    // Kernels read along rows, so a transposed input is cast as it lies, into transposed outputs.
    // Column sums keep their order of addition, and with it their bits, at the price of strided
    // reads.
    const bool flip = !is_row_major(x) && is_row_major(x.transposed()) && !column_sums;
    TileCastJob job{.x = flip ? x.transposed() : x,
                    .forms = {},
                    .tile_column_sums = static_cast<float*>(tile_sums.data),
                    .reset = call.take_counter_reset()};
    for (const CastTarget& target : targets) {
      job.forms.at(job.form_count++) = form_of(flip ? target.transposed() : target);
    }
    if (!try_cast_rows(call, job)) cast_tiles(call, job);
  }

  if (column_sums && x.shape.columns > 0) call.run(&Backend::sum_rows, tile_sums, *column_sums);
}

}  // namespace octavo
