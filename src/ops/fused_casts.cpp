#include "ops/fused_casts.h"

#include <algorithm>
#include <array>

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

/// A request for one of the matrices of a GatedGradientJob, from before the job to after it.
class ComputedTiles {
 public:
  ComputedTiles(Call& call, const CastRequest& request, const View& like)
      : call_(call), request_(request) {
    if (!std::ranges::all_of(request.targets(), suits_tile_job)) {
      outputs_.values = call.take_values(like.dtype, like.shape);
      return;
    }
    for (const CastTarget& target : request.targets()) {
      outputs_.forms.at(outputs_.form_count++) = target.form();
    }
    tile_sums_ = take_tile_sums(call, request, like.shape);
    outputs_.tile_column_sums = static_cast<float*>(tile_sums_.data);
  }

  const TileOutputs& outputs() const { return outputs_; }

  /// Does what the job has left.
  void finish() const {
    if (outputs_.values.data != nullptr) return cast(call_, outputs_.values, request_);
    finish_column_sums(call_, request_, tile_sums_);
  }

 private:
  Call& call_;
  const CastRequest& request_;
  TileOutputs outputs_{};
  View tile_sums_;
};

}  // namespace

void cast(Call& call, const RmsNorm& norm, const CastRequest& request) {
  cast_computed_rows(call, &Backend::cast_normalized, norm, norm.x, request);
}

void cast(Call& call, const GatedProduct& product, const CastRequest& request) {
  cast_computed_rows(call, &Backend::cast_gated, product, product.gate, request);
}

void cast(Call& call, const GatheredRows& rows, const CastRequest& request) {
  if (request.groups) return cast(call, rows.x, request, rows.source_rows);
  View like = rows.x;
  like.shape.rows = rows.count;
  cast_computed_rows(call, &Backend::cast_gathered, rows, like, request);
}

void cast_gated_gradient(Call& call, const GatedProduct& product, const View& gradient,
                         const GatedGradientRequest& request) {
  if (gradient.shape.elements() == 0) {
    cast(call, gradient, request.gate_gradient);
    cast(call, gradient, request.up_gradient);
    return cast(call, gradient, request.product);
  }
  const Call::Scope scope(call);
  const std::array results{ComputedTiles(call, request.gate_gradient, gradient),
                           ComputedTiles(call, request.up_gradient, gradient),
                           ComputedTiles(call, request.product, gradient)};
  View weight_shares;
  if (request.weight_gradient) {
    weight_shares =
        call.take_floats({1, ceil_div(gradient.shape.columns, kTileLength), gradient.shape.rows});
    // For the choices of experts that don't exist.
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
  if (weight_gradient) call.run(&Backend::sum_rows, job.weight_shares, *weight_gradient, Groups{});
}

}  // namespace octavo
