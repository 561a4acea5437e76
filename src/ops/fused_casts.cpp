#include "ops/fused_casts.h"

#include <algorithm>

#include "plan/layout.h"
#include "plan/row_cast_plan.h"

namespace octavo {
namespace {

/// The number of a norm's shares decides the order of a sum, so it can't follow the CPU's threads.
constexpr int kNominalCpuProcessors = 16;

bool suits_row_job(const CastRequest& request) {
  if (request.targets().size() != 1 || request.column_sums) return false;
  const CastTarget& target = request.targets().front();
  return target.out.granularity == Granularity::row && target.out.data.dtype == DType::e4m3 &&
         has_aligned_rows(target.out.data) && !target.scale_is_given && !target.fold;
}

template <typename Source>
void cast_computed_rows(Call& call, void (Backend::*run)(const FusedRowJob<Source>&) const,
                        const Source& source, const View& like, const CastRequest& request) {
  if (like.shape.elements() == 0) return cast(call, like, request);
  const Call::Scope scope(call);
  FusedRowJob<Source> job{
      source, {}, {}, plan_fused_rows(like.shape.columns, like.dtype), call.take_counter_reset()};
  if (suits_row_job(request)) {
    job.form = request.targets().front().form();
    return call.run(run, job);
  }
  job.values = call.take_values(like.dtype, like.shape);
  call.run(run, job);
  cast(call, job.values, request);
}

bool suits_tile_job(const CastTarget& target) {
  return target.out.data.dtype == DType::e4m3 &&
         (target.scale_is_given || !spans_tiles(target.out.granularity));
}

TileOutputs take_outputs(Call& call, const CastRequest& request, const View& like) {
  TileOutputs outputs{};
  if (!std::ranges::all_of(request.targets(), suits_tile_job)) {
    outputs.values = call.take_values(like.dtype, like.shape);
    return outputs;
  }
  for (const CastTarget& target : request.targets()) {
    outputs.forms.at(outputs.form_count++) = target.form();
  }
  if (request.column_sums) {
    const View sums = call.take_floats(scale_shape(like.shape, Granularity::column_tile));
    outputs.tile_column_sums = static_cast<float*>(sums.data);
  }
  return outputs;
}

/// Does what the job has left of a request.
void finish(Call& call, const CastRequest& request, const TileOutputs& outputs, Shape shape) {
  if (outputs.values.data != nullptr) return cast(call, outputs.values, request);
  if (!request.column_sums) return;
  const View sums = View::contiguous(outputs.tile_column_sums, DType::float32,
                                     scale_shape(shape, Granularity::column_tile));
  call.run(&Backend::sum_rows, sums, *request.column_sums);
}

}  // namespace

void cast(Call& call, const RmsNorm& norm, const CastRequest& request) {
  cast_computed_rows(call, &Backend::cast_normalized, norm, norm.x, request);
}

void cast(Call& call, const GatedProduct& product, const CastRequest& request) {
  cast_computed_rows(call, &Backend::cast_gated, product, product.gate, request);
}

void cast_gated_gradient(Call& call, const GatedProduct& product, const View& gradient,
                         const GatedGradientRequest& request) {
  if (gradient.shape.elements() == 0) {
    cast(call, gradient, request.gate_gradient);
    cast(call, gradient, request.up_gradient);
    return cast(call, gradient, request.product);
  }
  const Call::Scope scope(call);
  const GatedGradientJob job{product,
                             gradient,
                             take_outputs(call, request.gate_gradient, gradient),
                             take_outputs(call, request.up_gradient, gradient),
                             take_outputs(call, request.product, gradient),
                             call.take_counter_reset()};
  call.run(&Backend::cast_gated_gradient, job);
  finish(call, request.gate_gradient, job.gate_gradient, gradient.shape);
  finish(call, request.up_gradient, job.up_gradient, gradient.shape);
  finish(call, request.product, job.product, gradient.shape);
}

void find_norm_gradient(Call& call, const RmsNorm& norm, const View& gradient,
                        const std::optional<View>& x_gradient,
                        const std::optional<View>& weight_gradient) {
  const Call::Scope scope(call);
  const Shape shape = gradient.shape;
  const std::int64_t shares =
      plan_norm_shares(shape, call.is_on_gpu() ? call.processors() : kNominalCpuProcessors);
  const NormGradientJob job{
      .norm = norm,
      .gradient = gradient,
      .x_gradient = x_gradient.value_or(View{}),
      .weight_shares = weight_gradient ? call.take_floats({1, shares, shape.columns}) : View{},
      .shares = shares,
      .plan = plan_norm_gradient(shape.columns)};
  if (shape.rows > 0) call.run(&Backend::find_norm_gradient, job);
  if (weight_gradient) call.run(&Backend::sum_rows, job.weight_shares, *weight_gradient);
}

}  // namespace octavo
