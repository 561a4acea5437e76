#include "ops/fused_casts.h"

#include <algorithm>
#include <array>

#include "plan/layout.h"
#include "plan/row_cast_plan.h"

namespace octavo {
namespace {

bool suits_row_job(const CastRequest& request) {
  if (request.targets().size() != 1 || request.column_sums) return false;
  const CastTarget& target = request.targets().front();
  return target.out.granularity == Granularity::row && target.out.data.dtype == DType::e4m3 &&
         has_aligned_rows(target.out.data) && !target.scale_is_given && !target.fold;
}

template <typename Source>
void cast_computed_rows(Call& call, void (Backend::*run)(const FusedRowJob<Source>&) const,
                        const Source& source, const View& like, const CastRequest& request,
                        const View& values = {}) {
  if (like.shape.elements() == 0) return cast(call, like, request);
  const Call::Scope scope(call);
  FusedRowJob<Source> job{source,
                          {},
                          values,
                          plan_fused_rows(like.shape.columns, like.dtype),
                          call.take_counter_reset()};
  if (suits_row_job(request) && can_reduce_rows(call, job.plan)) {
    job.form = request.targets().front().form();
    return call.run(run, job);
  }
  if (values.data == nullptr) job.values = call.take_values(like.dtype, like.shape);
  call.run(run, job);
  cast(call, job.values, request);
}

template <typename Source>
void store_computed_rows(Call& call, void (Backend::*run)(const FusedRowJob<Source>&) const,
                         const Source& source, const View& out) {
  if (out.shape.elements() == 0) return;
  const RowCastPlan plan = plan_fused_rows(out.shape.columns, out.dtype);
  call.run(run, FusedRowJob<Source>{source, {}, out, plan, call.take_counter_reset()});
}

bool suits_tile_job(const CastRequest& request) {
  return std::ranges::all_of(request.targets(), [](const CastTarget& target) {
    return target.out.data.dtype == DType::e4m3 &&
           (target.scale_is_given || !spans_tiles(target.out.granularity));
  });
}

/// Turns a request into one matrix's outputs in a GatedGradientJob, and completes it after the job.
class ComputedTiles {
 public:
  /// If `values` has data, the matrix is stored there.
  ComputedTiles(Call& call, const CastRequest& request, const View& like, const View& values)
      : call_(call), request_(request), is_cast_by_job_(suits_tile_job(request)) {
    outputs_.values = values;
    if (!is_cast_by_job_) {
      if (values.data == nullptr) outputs_.values = call.take_values(like.dtype, like.shape);
      return;
    }
    outputs_.forms = request.forms();
    tile_sums_ = take_tile_sums(call, request, like.shape);
    outputs_.tile_column_sums = static_cast<float*>(tile_sums_.data);
  }

  const TileOutputs& outputs() const { return outputs_; }

  /// Casts the stored values, or completes the column sums.
  void finish() const {
    if (!is_cast_by_job_) return cast(call_, outputs_.values, request_);
    finish_column_sums(call_, request_, tile_sums_);
  }

 private:
  Call& call_;
  const CastRequest& request_;
  bool is_cast_by_job_;
  TileOutputs outputs_{};
  View tile_sums_;
};

/// For a request that isn't joined.
void run_gated_gradient(Call& call, const GatedProduct& product, const View& gradient,
                        const GatedGradientRequest& request) {
  if (gradient.shape.elements() == 0) {
    cast(call, gradient, request.first);
    cast(call, gradient, request.second);
    return cast(call, gradient, request.product);
  }
  const Call::Scope scope(call);
  const std::array results{ComputedTiles(call, request.first, gradient, request.first_values),
                           ComputedTiles(call, request.second, gradient, request.second_values),
                           ComputedTiles(call, request.product, gradient, request.product_values)};
  View weight_shares;
  if (request.weight_gradient) {
    weight_shares =
        call.take_floats({1, ceil_div(gradient.shape.columns, kTileLength), gradient.shape.rows});
    // The job writes nothing for choices of experts that don't exist, so those must start as zero.
    call.run(&Backend::fill, weight_shares, 0.0F);
  }
  call.run(&Backend::cast_gated_gradient,
           GatedGradientJob{product, gradient, results[0].outputs(), results[1].outputs(),
                            results[2].outputs(), call.take_counter_reset(), request.groups,
                            static_cast<float*>(weight_shares.data), request.choice_of_row});
  for (const ComputedTiles& result : results) result.finish();
  if (request.weight_gradient) {
    call.run(&Backend::sum_rows, weight_shares, *request.weight_gradient, Groups{});
  }
}

}  // namespace

void cast(Call& call, const RowNorm& norm, const CastRequest& request, const View& values) {
  cast_computed_rows(call, &Backend::cast_normalized, norm, norm.x, request, values);
}

void cast(Call& call, const GatedProduct& product, const CastRequest& request, const View& values) {
  cast_computed_rows(call, &Backend::cast_gated, product, product.gate, request, values);
}

void cast(Call& call, const GatheredRows& rows, const CastRequest& request) {
  if (request.groups) return cast(call, rows.x, request, rows.routing.token_of_row);
  View like = rows.x;
  like.shape = rows.shape();
  cast_computed_rows(call, &Backend::cast_gathered, rows, like, request);
}

void recast(Call& call, const RowNorm& norm, const CastTarget& target) {
  if (norm.x.shape.elements() == 0) return cast(call, norm.x, target);
  call.run(&Backend::recast_normalized, NormRecastJob{norm, target.form()});
}

void normalize(Call& call, const RowNorm& norm, const View& residual, float multiplier,
               const View& out) {
  if (out.shape.elements() == 0) return;
  call.run(&Backend::normalize, NormJob{norm, residual, multiplier, out,
                                        plan_fused_rows(out.shape.columns, norm.x.dtype)});
}

void find_norm_gradient(Call& call, const RowNorm& norm, const IncomingGradients& incoming,
                        const NormGradients& gradients) {
  const Call::Scope scope(call);
  const Shape shape = norm.x.shape;
  NormGradientJob job{.norm = norm,
                      .gradient = incoming.gradient,
                      .x_gradient = gradients.x.value_or(View{}),
                      .weight_shares = {},
                      .plan = {},
                      .skip_gradient = gradients.x ? incoming.skip.value_or(View{}) : View{},
                      .multiplier = incoming.multiplier};
  job.plan = plan_norm_gradient(shape.columns, job.is_basic());
  job.shares = plan_norm_shares(shape, job.is_basic(), call.reproducible_processors());
  if (gradients.weight) job.weight_shares = call.take_floats({1, job.shares, shape.columns});
  if (gradients.bias) job.bias_shares = call.take_floats({1, job.shares, shape.columns});
  if (shape.rows > 0) call.run(&Backend::find_norm_gradient, job);
  if (gradients.weight)
    call.run(&Backend::sum_rows, job.weight_shares, *gradients.weight, Groups{});
  if (gradients.bias) call.run(&Backend::sum_rows, job.bias_shares, *gradients.bias, Groups{});
}

GateAndUp GateAndUp::of(MlpForm form, const View& first, const View& second) {
  if (!is_joined(form)) return {first, form == MlpForm::gated ? second : View{}};
  const std::int64_t hidden = first.shape.columns / 2;
  const View left = column_slice(first, 0, hidden);
  const View right = column_slice(first, hidden, hidden);
  return form == MlpForm::gate_up ? GateAndUp{left, right} : GateAndUp{right, left};
}

void cast_gated_gradient(Call& call, const GatedProduct& product, const View& gradient,
                         const GatedGradientRequest& request) {
  const bool is_stored = request.first_values.data != nullptr;
  if (!is_joined(request.form) || (request.first.is_empty() && !is_stored)) {
    return run_gated_gradient(call, product, gradient, request);
  }
  const auto [batches, rows, hidden] = gradient.shape;
  const CastRequest& joined = request.first;
  GatedGradientRequest halves = request;
  halves.form = MlpForm::gated;
  halves.first = halves.second = {};
  // Each half writes its own part of the joined forms, unless a scale would span both.
  const bool casts_halves = hidden % kTileLength == 0 && suits_tile_job(joined);
  if (casts_halves) {
    const bool gate_is_first = request.form == MlpForm::gate_up;
    halves.first = joined.column_slice(gate_is_first ? 0 : hidden, hidden);
    halves.second = joined.column_slice(gate_is_first ? hidden : 0, hidden);
  }
  const Call::Scope scope(call);
  View values = request.first_values;
  if (!is_stored && !casts_halves)
    values = call.take_values(gradient.dtype, {batches, rows, 2 * hidden});
  if (values.data != nullptr) {
    const GateAndUp parts = GateAndUp::of(request.form, values);
    halves.first_values = parts.gate;
    halves.second_values = parts.up;
  }
  run_gated_gradient(call, product, gradient, halves);
  if (!casts_halves) cast(call, values, joined);
}

void store_gathered(Call& call, const GatheredRows& rows, const View& out) {
  store_computed_rows(call, &Backend::cast_gathered, rows, out);
}

void store_gated(Call& call, const GatedProduct& product, const View& out) {
  store_computed_rows(call, &Backend::cast_gated, product, out);
}

void store_gated_gradient(Call& call, const GatedProduct& product, const View& gradient,
                          const GateAndUp& out) {
  run_gated_gradient(
      call, product, gradient,
      {.first = {}, .second = {}, .first_values = out.gate, .second_values = out.up});
}

}  // namespace octavo
