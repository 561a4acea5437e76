// Reads a tile once, and makes up to two FP8 forms of it and its column sums.
//
// A form has one multiplier for each line of the tile, and may have a fold for each position along
// the lines. Threads take turns at two jobs, with a barrier between:
//
//   as one of the 128 lines of form 0 or 1      as a patch
//   1. fetch a fold                             load
//   2.                                          find the amax of its eight lines
//   3. find a multiplier, write the scale
//   4.                                          convert and store
#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/tile_lines.cuh"

namespace octavo::cuda {
namespace {

constexpr int kMaxForms = std::tuple_size_v<decltype(TileCastJob::forms)>;
static_assert(kTileThreads == kMaxForms * kTileLength);

struct FormMemory {
  TileLines folds;
  TileLines multipliers;
  LineReduction line_amax;
  std::uint32_t block_amax;
};

__device__ void fetch_fold(const CastForm& form, Shape shape, Element tile, int position,
                           FormMemory& shared) {
  const Element at = line_origin(tile, !lines_are_rows(form.granularity), position);
  shared.folds[position] =
      is_inside(at, shape) ? form.fold.value(at.batch, at.row, at.column) : 1.0F;
  if (position == 0) shared.block_amax = 0;
}

template <bool LinesAreRows, typename In>
__device__ void measure(const Patch<In>& x, const CastForm& form, FormMemory& shared) {
  const auto [down, across] = PatchIndex::own();
  const int place = LinesAreRows ? across : down;
  const PatchLines folds = shared.folds.patches[place];
  const PatchLines amax = line_amaxes<LinesAreRows>([&](int row, int column) {
    return x.rows[row][column] * folds[LinesAreRows ? column : row];
  });
  if (form.granularity == Granularity::block) {
    raise_to_warp_amax(shared.block_amax, amax);
  } else {
    shared.line_amax.put(LinesAreRows ? down : across, place, amax);
  }
}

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

/// Many lines and tiles may share a scale. The one that holds its group's first element writes it.
__device__ bool starts_group(Element at, Granularity granularity) {
  switch (granularity) {
    case Granularity::tensor: return at.batch == 0 && at.row == 0 && at.column == 0;
    case Granularity::row: return at.column == 0;
    case Granularity::column: return at.row == 0;
    case Granularity::block: return at.row % kTileLength == 0;
    default: return true;
  }
}

__device__ float find_multiplier(const CastForm& form, Element at, int line, FormMemory& shared) {
  float* const scale = form.scales.at(at.batch, at.row, at.column);
  if (form.source == ScaleSource::given) return 1.0F / *scale;
  float amax = 0;
  if (form.source == ScaleSource::amax) {
    amax = *form.amax.at(at.batch, at.row, at.column);
  } else if (form.granularity == Granularity::block) {
    amax = float_from_bits(shared.block_amax);
  } else {
    amax = shared.line_amax.combine(line, [](float a, float b) { return ptx::max_or_nan(a, b); });
  }
  const Scaling scaling = form.rule(amax);
  if (starts_group(at, form.granularity)) *scale = scaling.scale;
  return scaling.multiplier;
}

/// The result is plain bytes, whichever format `Out` is.
template <bool LinesAreRows, Fp8 Out, typename In>
__device__ Patch<E4M3> convert(const Patch<In>& x, const FormMemory& shared) {
  const auto [down, across] = PatchIndex::own();
  const PatchLines folds = shared.folds.patches[LinesAreRows ? across : down];
  const PatchLines multipliers = shared.multipliers.patches[LinesAreRows ? down : across];
  Patch<E4M3> codes;
#pragma unroll
  for (int row = 0; row < kChunkLength; ++row) {
    const Chunk<Out> chunk = Chunk<Out>::from([&](int column) {
      return x.rows[row][column] * folds[LinesAreRows ? column : row] *
             multipliers[LinesAreRows ? row : column];
    });
    codes.rows[row] = {{chunk.words[0], chunk.words[1]}};
  }
  return codes;
}

template <typename In>
__device__ void turn_infinities_to_nan(Patch<In>& x) {
#pragma unroll
  for (Chunk<In>& row : x.rows) {
    row = Chunk<In>::from([&](int column) { return infinity_to_nan(row[column]); });
  }
}

// Three blocks on a multiprocessor keep memory busy while one of them computes.
template <typename In>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 3 : 2)
    cast_tiles_kernel(const __grid_constant__ TileCastJob job) {
  __shared__ FormMemory shared[kMaxForms];
  __shared__ LineReduction column_sums;
  const Shape shape = job.x.shape;
  const Element tile = tile_origin(shape);
  const Element patch = PatchIndex::own().origin(tile);
  const int own_form = static_cast<int>(threadIdx.x / kTileLength);
  const int own_line = static_cast<int>(threadIdx.x % kTileLength);
  const bool has_line = own_form < job.form_count;

  wait_for_earlier_kernels();
  reset_counters(job.reset);
  Patch<In> x = Patch<In>::load(job.x, patch);
  if (has_line) fetch_fold(job.forms[own_form], shape, tile, own_line, shared[own_form]);
  __syncthreads();

#pragma unroll 1
  for (int i = 0; i < job.form_count; ++i) {
    const CastForm& form = job.forms[i];
    if (form.source != ScaleSource::local) continue;
    if (lines_are_rows(form.granularity)) {
      x.keep_packed();
      measure<true>(x, form, shared[i]);
    } else {
      x.keep_packed();
      measure<false>(x, form, shared[i]);
    }
  }
  if (job.tile_column_sums != nullptr) {
    x.keep_packed();
    add_up_columns(x, column_sums);
  }
  __syncthreads();

  if (has_line) {
    const CastForm& form = job.forms[own_form];
    const Element at = line_origin(tile, lines_are_rows(form.granularity), own_line);
    shared[own_form].multipliers[own_line] =
        is_inside(at, shape) ? find_multiplier(form, at, own_line, shared[own_form]) : 0.0F;
  }
  if (job.tile_column_sums != nullptr && own_form == 1 && tile.column + own_line < shape.columns) {
    const std::int64_t tile_row =
        tile.batch * ceil_div(shape.rows, kTileLength) + tile.row / kTileLength;
    job.tile_column_sums[tile_row * shape.columns + tile.column + own_line] =
        column_sums.combine(own_line, [](float a, float b) { return a + b; });
  }
  __syncthreads();

#pragma unroll 1
  for (int i = 0; i < job.form_count; ++i) {
    const CastForm& form = job.forms[i];
    // This can't change the other form: an infinity makes its whole group NaN there anyway.
    if (form.source == ScaleSource::given) turn_infinities_to_nan(x);
    const Patch<E4M3> codes = visit_fp8(form.codes.dtype, [&]<typename Out>(Out) {
      if (lines_are_rows(form.granularity)) {
        x.keep_packed();
        return convert<true, Out>(x, shared[i]);
      }
      x.keep_packed();
      return convert<false, Out>(x, shared[i]);
    });
    codes.store(form.codes, patch);
  }
}

}  // namespace

void cast_tiles(const TileCastJob& job, cudaStream_t stream) {
  visit_float(job.x.dtype, [&]<typename In>(In) {
    launch(cast_tiles_kernel<In>, tile_grid(job.x.shape), stream, job);
  });
}

}  // namespace octavo::cuda
