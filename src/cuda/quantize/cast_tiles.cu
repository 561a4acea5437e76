// Reads a tile once, and makes up to two FP8 forms of it and its column sums.
#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/strip_amax.cuh"
#include "cuda/quantize/tile_forms.cuh"

namespace octavo::cuda {
namespace {

struct Parameters {
  TiledView x;
  TileForms forms;
  CounterReset reset;
  CastOrder order;
  std::uint32_t* strip_counters;
};

/// One form without a fold, which leaves registers for a fourth block on the multiprocessor.
template <typename In, Fp8 Out, bool ByRows>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 4 : 2)
    cast_one_form_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ FormMemory shared;
  __shared__ TileStaging staging;
  const FormOutput& output = ByRows ? parameters.forms.by_rows : parameters.forms.by_columns;
  const CastForm& form = output.form;
  const Element tile = parameters.order.origin(blockIdx.x);
  const bool has_line = threadIdx.x < kTileLength;

  wait_for_earlier_kernels();
  Patch<In> x = Patch<In>::load(parameters.x, tile);
  reset_counters(parameters.reset);
  if (parameters.strip_counters != nullptr) {
    const StripMeeting meeting{parameters.strip_counters, parameters.order};
    meeting.find_amax<ByRows>(x, parameters.x.view, tile, form, shared.amax);
  } else if (form.source == ScaleSource::local) {
    measure<ByRows, false>(x, output, shared);
    __syncthreads();
  }
  if (has_line) find_multiplier(form, ByRows, tile, static_cast<int>(threadIdx.x), shared);
  __syncthreads();
  convert_and_write<ByRows, false, Out>(x, output, tile, shared, staging);
}

/// Three blocks on a multiprocessor keep memory busy while one of them computes.
template <typename In, Fp8 Out>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 3 : 2)
    cast_gradient_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ TileFormsMemory shared;
  const Element tile = parameters.order.origin(blockIdx.x);

  wait_for_earlier_kernels();
  Patch<In> x = Patch<In>::load(parameters.x, tile);
  Patch<In>::prefetch(parameters.x, parameters.order);
  reset_counters(parameters.reset);
  parameters.forms.make<Out>(x, parameters.x.view.shape, tile, shared);
}

Parameters parameters_for(const TileCastJob& job) {
  return {TiledView(job.x),
          TileForms(std::span(job.forms.data(), job.form_count), job.tile_column_sums), job.reset,
          job.strip_counters != nullptr ? CastOrder(job.x.shape, job.forms[0].granularity)
                                        : CastOrder(job.x.shape),
          job.strip_counters};
}

}  // namespace

void cast_tiles(const TileCastJob& job, cudaStream_t stream) {
  const Parameters parameters = parameters_for(job);
  const Grid grid{.blocks = parameters.order.tiles(), .threads = kTileThreads};
  const bool is_plain =
      job.form_count == 1 && !job.forms[0].fold && job.tile_column_sums == nullptr;
  visit_float(job.x.dtype, [&]<typename In>(In) {
    visit_fp8(job.forms[0].codes.dtype, [&]<typename Out>(Out) {
      auto* const one_form = parameters.forms.by_rows.exists ? cast_one_form_kernel<In, Out, true>
                                                             : cast_one_form_kernel<In, Out, false>;
      launch(is_plain ? one_form : cast_gradient_kernel<In, Out>, grid, stream, parameters);
    });
  });
}

}  // namespace octavo::cuda
