// Reads a tile once, and makes up to two FP8 forms of it and its column sums.
//
// Threads take turns at two jobs, with a barrier between:
//
//   as one of a form's 128 lines                as a patch
//   1. fetch a fold                             load
//   2.                                          find the amax of its eight lines
//   3. find a multiplier, write the scale
//   4.                                          convert and write
#include <span>

#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/strip_amax.cuh"
#include "cuda/quantize/tile_form.cuh"

namespace octavo::cuda {
namespace {

static_assert(kTileThreads == 2 * kTileLength);

struct Output {
  bool exists = false;
  CastForm form;
  TileWriter writer;
};

/// Which way a form's lines run decides which registers meet, so each way has its own code.
struct Parameters {
  TiledView x;
  Output by_rows;
  Output by_columns;
  float* tile_column_sums;
  CounterReset reset;
  CastOrder order;
  std::uint32_t* strip_counters;
};

template <bool ByRows, bool Folds, typename In>
__device__ void measure(Patch<In>& x, const Output& output, FormMemory& shared) {
  if (!output.exists || output.form.source != ScaleSource::local) return;
  x.keep_packed();
  FoldedPatch<ByRows, Folds, In>(x, shared).measure(shared.amax);
}

template <bool ByRows, bool Folds, Fp8 Out, typename In>
__device__ void convert_and_write(Patch<In>& x, const Output& output, Element tile,
                                  const FormMemory& shared, TileStaging& staging) {
  if (!output.exists) return;
  if (output.form.source == ScaleSource::given) {
    // This can't change another form: an infinity makes its whole group NaN there anyway.
#pragma unroll
    for (Chunk<In>& row : x.rows) row.turn_infinities_to_nan();
  }
  x.keep_packed();
  output.writer.write(FoldedPatch<ByRows, Folds, In>(x, shared).template convert<Out>(shared), tile,
                      staging);
}

/// One form without a fold, which leaves registers for a fourth block on the multiprocessor.
template <typename In, Fp8 Out, bool ByRows>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 4 : 2)
    cast_one_form_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ FormMemory shared;
  __shared__ TileStaging staging;
  const Output& output = ByRows ? parameters.by_rows : parameters.by_columns;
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

/// Half of the threads stand for the rows, and half for the columns. Three blocks on a
/// multiprocessor keep memory busy while one of them computes.
template <typename In, Fp8 Out>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 3 : 2)
    cast_gradient_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ FormMemory rows;
  __shared__ FormMemory columns;
  __shared__ ColumnSums sums;
  __shared__ TileStaging staging;
  const Element tile = parameters.order.origin(blockIdx.x);
  const int line = static_cast<int>(threadIdx.x % kTileLength);
  const bool has_row = threadIdx.x < kTileLength && parameters.by_rows.exists;
  const bool has_column = threadIdx.x >= kTileLength && parameters.by_columns.exists;

  wait_for_earlier_kernels();
  Patch<In> x = Patch<In>::load(parameters.x, tile);
  Patch<In>::prefetch(parameters.x, parameters.order);
  if (has_row) fetch_fold(parameters.by_rows.form, true, tile, line, rows);
  if (has_column) fetch_fold(parameters.by_columns.form, false, tile, line, columns);
  reset_counters(parameters.reset);
  __syncthreads();

  measure<true, true>(x, parameters.by_rows, rows);
  measure<false, true>(x, parameters.by_columns, columns);
  if (parameters.tile_column_sums != nullptr) sums.add(x);
  __syncthreads();

  if (has_row) find_multiplier(parameters.by_rows.form, true, tile, line, rows);
  if (has_column) find_multiplier(parameters.by_columns.form, false, tile, line, columns);
  if (parameters.tile_column_sums != nullptr && threadIdx.x < kTileLength) {
    sums.write(parameters.tile_column_sums, parameters.x.view.shape, tile, line);
  }
  __syncthreads();

  convert_and_write<true, true, Out>(x, parameters.by_rows, tile, rows, staging);
  if (parameters.by_rows.writer.uses_staging()) __syncthreads();
  convert_and_write<false, true, Out>(x, parameters.by_columns, tile, columns, staging);
}

Parameters parameters_for(const TileCastJob& job) {
  Parameters parameters{};
  parameters.x = TiledView(job.x);
  parameters.tile_column_sums = job.tile_column_sums;
  parameters.reset = job.reset;
  parameters.strip_counters = job.strip_counters;
  parameters.order = job.strip_counters != nullptr
                         ? CastOrder(job.x.shape, job.forms[0].granularity)
                         : CastOrder(job.x.shape);
  for (const CastForm& form : std::span(job.forms.data(), job.form_count)) {
    // A second form by tensor takes the columns: one scale fits lines that run either way.
    const bool by_rows = lines_are_rows(form.granularity) && !parameters.by_rows.exists;
    // Through a reference: assigning a temporary to a conditional, GCC 12 builds it in one arm
    // only.
    Output& output = by_rows ? parameters.by_rows : parameters.by_columns;
    output = {true, form, TileWriter(form.codes)};
  }
  return parameters;
}

}  // namespace

void cast_tiles(const TileCastJob& job, cudaStream_t stream) {
  const Parameters parameters = parameters_for(job);
  const Grid grid{.blocks = parameters.order.tiles(), .threads = kTileThreads};
  const bool is_plain =
      job.form_count == 1 && !job.forms[0].fold && job.tile_column_sums == nullptr;
  visit_float(job.x.dtype, [&]<typename In>(In) {
    visit_fp8(job.forms[0].codes.dtype, [&]<typename Out>(Out) {
      auto* const one_form = parameters.by_rows.exists ? cast_one_form_kernel<In, Out, true>
                                                       : cast_one_form_kernel<In, Out, false>;
      launch(is_plain ? one_form : cast_gradient_kernel<In, Out>, grid, stream, parameters);
    });
  });
}

}  // namespace octavo::cuda
