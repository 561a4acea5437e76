// Reads a tile once, and makes up to two FP8 forms of it and its column sums.
#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/gradient_forms.cuh"
#include "cuda/runtime/architecture.cuh"

namespace octavo::cuda {
namespace {

template <typename Forms>
struct Parameters {
  TiledView x;
  Forms forms;
  CounterReset reset;
  TileWalk walk;
  const int* source_rows;
};

/// One form leaves registers for a fourth block on a multiprocessor, but only Hopper has shared
/// memory for it.
constexpr int kOneFormBlocks = kCompilesForHopper ? 4 : 3;

/// Makes one form without a fold.
template <typename In, Fp8 Out, bool ByRows, bool Gathers = false>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? kOneFormBlocks : 2)
    cast_one_form_kernel(const __grid_constant__ Parameters<TileForms> parameters) {
  __shared__ FormMemory shared;
  __shared__ TileStaging staging;
  const FormOutput& output = ByRows ? parameters.forms.by_rows : parameters.forms.by_columns;
  const CastForm& form = output.form;
  // The groups' tables are in global memory.
  if (Gathers) wait_for_earlier_kernels();
  const TilePlace place = parameters.walk.own<Gathers>();
  const Element tile = place.written;
  const bool has_line = threadIdx.x < kTileLength;

  if (!Gathers) wait_for_earlier_kernels();
  Patch<In> x =
      Gathers ? Patch<In>::gather(place.clip(parameters.x).view, place.read, parameters.source_rows)
              : Patch<In>::load(parameters.x, tile);
  reset_counters(parameters.reset);
  if (Gathers && !place.exists()) return;
  if (form.source == ScaleSource::local) {
    measure<ByRows, false>(x, output, shared);
    __syncthreads();
  }
  if (has_line) find_multiplier(form, ByRows, place, static_cast<int>(threadIdx.x), shared);
  __syncthreads();
  convert_and_write<ByRows, false, Out>(x, output, tile, shared, staging);
}

/// The general tile cast. Three blocks on a multiprocessor keep memory busy while one computes.
template <typename In, Fp8 Out, bool Grouped, typename Forms = TileForms>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 3 : 2)
    cast_gradient_kernel(const __grid_constant__ Parameters<Forms> parameters) {
  __shared__ TileFormsMemory shared;
  const int* const source_rows = Grouped ? parameters.source_rows : nullptr;

  wait_for_earlier_kernels();
  const TilePlace tile = parameters.walk.template own<Grouped>();
  // A gather needs no prefetch: all but a token's first choice find it in L2.
  const TilePlace later = source_rows != nullptr ? tile : parameters.walk.template ahead<Grouped>();
  reset_counters(parameters.reset);
  if (Grouped && !tile.exists()) return;
  const Forms& forms = parameters.forms;
  const float fold = forms.fetch_fold(tile);
  const TiledView input = tile.clip(parameters.x);
  Patch<In> x;
  if (source_rows != nullptr) {
    x = Patch<In>::gather(input.view, tile.read, source_rows);
  } else {
    x = Patch<In>::load(input, tile.read);
    Patch<In>::prefetch(later.clip(parameters.x), later.read);
  }
  forms.template make<Out>(x, fold, parameters.walk.shape(), tile, shared);
}

template <typename Forms>
Parameters<Forms> parameters_for(const TileCastJob& job, const Forms& forms) {
  return {TiledView(job.x), forms, job.reset,
          job.source_rows != nullptr ? TileWalk::in_bands(job.x, job.groups)
                                     : TileWalk(job.x.shape, job.groups),
          job.source_rows};
}

}  // namespace

void cast_tiles(const TileCastJob& job, cudaStream_t stream) {
  const CastForms& forms = job.forms;
  const bool is_plain = forms.size() == 1 && !forms[0].fold && job.tile_column_sums == nullptr;
  if ((job.groups || !is_plain) && GradientForms::suits(job.x.dtype, forms, job.tile_column_sums)) {
    const Parameters parameters = parameters_for(job, GradientForms(forms));
    return launch(job.groups ? cast_gradient_kernel<BFloat16, E4M3, true, GradientForms>
                             : cast_gradient_kernel<BFloat16, E4M3, false, GradientForms>,
                  parameters.walk.grid(), stream, parameters);
  }
  const Parameters parameters =
      parameters_for(job, TileForms(forms, job.tile_column_sums, job.column_sum_gain));
  const Grid grid = parameters.walk.grid();
  visit_float(job.x.dtype, [&]<typename In>(In) {
    if (is_plain && job.source_rows != nullptr && parameters.forms.by_rows.exists) {
      return launch(cast_one_form_kernel<In, E4M3, true, true>, grid, stream, parameters);
    }
    if (job.groups) return launch(cast_gradient_kernel<In, E4M3, true>, grid, stream, parameters);
    visit_fp8(job.forms[0].codes.dtype, [&]<typename Out>(Out) {
      auto* const one_form = parameters.forms.by_rows.exists ? cast_one_form_kernel<In, Out, true>
                                                             : cast_one_form_kernel<In, Out, false>;
      launch(is_plain ? one_form : cast_gradient_kernel<In, Out, false>, grid, stream, parameters);
    });
  });
}

}  // namespace octavo::cuda
