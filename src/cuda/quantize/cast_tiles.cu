// Reads a tile once, and makes up to two FP8 forms of it and its column sums.
//
// Threads take turns at two jobs, with a barrier between:
//
//   as one of the 128 lines of form 0 or 1      as a patch
//   1. fetch a fold                             load
//   2.                                          find the amax of its eight lines
//   3. find a multiplier, write the scale
//   4.                                          convert and write
#include <cstdlib>
#include "cuda/jobs.h"
#include "cuda/ptx/counter.cuh"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/tile_form.cuh"

namespace octavo::cuda {
namespace {

constexpr int kMaxForms = std::tuple_size_v<decltype(TileCastJob::forms)>;
constexpr int kLineWarps = kTileLength / kWarpThreads;
static_assert(kTileThreads == kMaxForms * kTileLength);

struct Parameters {
  TileCastJob job;
  TiledView x;
  TileWriter writers[kMaxForms];
  StripOrder order;
  TwoPassOrder passes;
};

template <typename In>
__device__ void add_up_columns(const Patch<In>& x, LineReduction& reduction) {
  PatchLines sums{};
#pragma unroll
  for (const Chunk<In>& row : x.rows) {
#pragma unroll
    for (int column = 0; column < kChunkLength; ++column) sums[column] += row[column];
  }
  const auto [down, across] = PatchIndex::own();
  reduction.put(across, down, sums);
}

__device__ void write_column_sum(const TileCastJob& job, Element tile, int line,
                                 LineReduction& reduction) {
  const Shape shape = job.x.shape;
  if (tile.column + line >= shape.columns) return;
  const std::int64_t tile_row =
      tile.batch * ceil_div(shape.rows, kTileLength) + tile.row / kTileLength;
  job.tile_column_sums[tile_row * shape.columns + tile.column + line] = reduction.sum(line);
}

template <bool Folds, Fp8 Out, typename In>
__device__ void convert_and_write(Patch<In>& x, const CastForm& form, const TileWriter& writer,
                                  Element tile, const FormMemory& shared, TileStaging& staging) {
  if (form.source == ScaleSource::given) {
    // This can't change another form: an infinity makes its whole group NaN there anyway.
#pragma unroll
    for (Chunk<In>& row : x.rows) row.turn_infinities_to_nan();
  }
  const CodePatch codes = visit_folded<Folds>(
      x, form, shared, [&](const auto& patch) { return patch.template convert<Out>(shared); });
  writer.write(codes, tile, staging);
}

/// One form without a fold, which leaves registers for a fourth block on the multiprocessor.
template <typename In, Fp8 Out>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 4 : 2)
    cast_one_form_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ FormMemory shared;
  __shared__ TileStaging staging;
  const TileCastJob& job = parameters.job;
  const CastForm& form = job.forms[0];
  const bool two_passes = job.strip_counters != nullptr;
  const auto [index, measures] =
      two_passes ? parameters.passes.task(blockIdx.x) : TwoPassOrder::Task{blockIdx.x, false};
  const Element tile = parameters.order.origin(index);
  const bool has_line = threadIdx.x < kTileLength;

  wait_for_earlier_kernels();
  Patch<In> x = Patch<In>::load(parameters.x, tile);
  reset_counters(job.reset);
  if (two_passes) {
    std::uint32_t* const counter = &job.strip_counters[parameters.order.strip(index)];
    if (measures) {
      raise_line_amax(x, tile, job.x.shape, form.granularity, form.amax, shared.amax);
      __syncwarp();
      if (has_line && ptx::lane() == 0) ptx::count_up(counter);
      return;
    }
    if (has_line) ptx::wait_for_count(counter, parameters.order.strip_tiles() * kLineWarps);
  } else if (form.source == ScaleSource::local) {
    visit_folded<false>(x, form, shared, [&](const auto& patch) { patch.measure(shared.amax); });
    __syncthreads();
  }
  if (has_line) find_multiplier(form, tile, static_cast<int>(threadIdx.x), shared);
  __syncthreads();
  convert_and_write<false, Out>(x, form, parameters.writers[0], tile, shared, staging);
}

/// Three blocks on a multiprocessor keep memory busy while one of them computes.
template <typename In, Fp8 Out>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 3 : 2)
    cast_gradient_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ FormMemory shared[kMaxForms];
  __shared__ LineReduction column_sums;
  __shared__ TileStaging staging;
  const TileCastJob& job = parameters.job;
  const Element tile = parameters.order.origin(blockIdx.x);
  const int line = static_cast<int>(threadIdx.x % kTileLength);
  const auto for_each_form = [&](const auto& step) {
#pragma unroll
    for (int i = 0; i < kMaxForms; ++i) {
      if (i < job.form_count) step(i);
    }
  };
  const auto has_line_of = [](int form) {
    return static_cast<int>(threadIdx.x / kTileLength) == form;
  };

  wait_for_earlier_kernels();
  Patch<In> x = Patch<In>::load(parameters.x, tile);
  for_each_form([&](int i) {
    if (has_line_of(i)) fetch_fold(job.forms[i], tile, line, shared[i]);
  });
  reset_counters(job.reset);
  __syncthreads();

  for_each_form([&](int i) {
    if (job.forms[i].source != ScaleSource::local) return;
    visit_folded<true>(x, job.forms[i], shared[i],
                       [&](const auto& patch) { patch.measure(shared[i].amax); });
  });
  if (job.tile_column_sums != nullptr) {
    x.keep_packed();
    add_up_columns(x, column_sums);
  }
  __syncthreads();

  for_each_form([&](int i) {
    if (has_line_of(i)) find_multiplier(job.forms[i], tile, line, shared[i]);
  });
  if (job.tile_column_sums != nullptr && has_line_of(1))
    write_column_sum(job, tile, line, column_sums);
  __syncthreads();

  for_each_form([&](int i) {
    if (i > 0 && parameters.writers[i - 1].uses_staging()) __syncthreads();
    convert_and_write<true, Out>(x, job.forms[i], parameters.writers[i], tile, shared[i], staging);
  });
}

}  // namespace

void cast_tiles(const TileCastJob& job, cudaStream_t stream) {
  const bool two_passes = job.strip_counters != nullptr;
  const StripOrder order(
      job.x.shape,
      two_passes || getenv("DOWN")
          ? (getenv("DOWN") && !two_passes ? Granularity::column : job.forms[0].granularity)
          : Granularity::row);
  const Parameters parameters{job,
                              TiledView(job.x),
                              {TileWriter(job.forms[0].codes), TileWriter(job.forms[1].codes)},
                              order,
                              TwoPassOrder(order, getenv("SL") ? atoi(getenv("SL")) : 256)};
  const bool is_plain =
      job.form_count == 1 && !job.forms[0].fold && job.tile_column_sums == nullptr;
  visit_float(job.x.dtype, [&]<typename In>(In) {
    visit_fp8(job.forms[0].codes.dtype, [&]<typename Out>(Out) {
      launch(is_plain ? cast_one_form_kernel<In, Out> : cast_gradient_kernel<In, Out>,
             {.blocks = order.tiles() * (two_passes ? 2 : 1), .threads = kTileThreads}, stream,
             parameters);
    });
  });
}

}  // namespace octavo::cuda
