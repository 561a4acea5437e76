// The tile cast with a norm before it, for a backward pass that didn't save the norm's codes. The
// rows' statistics are known by then, so a tile needs nothing from its neighbours.
#include "cuda/jobs.h"
#include "cuda/quantize/row_norm.cuh"
#include "cuda/quantize/tile_forms.cuh"

namespace octavo::cuda {
namespace {

struct Parameters {
  RowNorm norm;
  TiledView x;
  FormOutput output;
  TileWalk walk;
};

/// The weight and the bias take the registers of a fourth block, so it prefetches in its place.
template <typename In>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 3 : 2)
    recast_normalized_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ FormMemory shared;
  __shared__ TileStaging staging;
  __shared__ RowStatistics statistics[kTileLength];
  const RowNorm& norm = parameters.norm;
  const CastForm& form = parameters.output.form;
  const TilePlace place = parameters.walk.own<false>();
  const Element tile = place.written;
  const int line = static_cast<int>(threadIdx.x % kTileLength);
  const bool finds_multiplier = threadIdx.x < kTileLength;
  const bool is_local = form.source == ScaleSource::local;

  wait_for_earlier_kernels();
  Patch<In> x = Patch<In>::template load<true>(parameters.x, tile);
  Patch<In>::prefetch(parameters.x, parameters.walk.ahead<false>().read);
  // While the tile is on its way, half the threads fetch its rows' statistics, and half the scales.
  if (!finds_multiplier) {
    const std::int64_t row = tile.row + line;
    statistics[line] = RowStatistics::load<false>(norm, row, row < norm.x.shape.rows);
  } else if (!is_local) {
    find_multiplier(form, true, place, line, shared);
  }
  const Element at = PatchIndex::own().origin(tile);
  const int rows = rows_inside(norm.x, at);
  const Affine<NormConfig<In, AnyFloat, false>> affine(norm, at.column, rows > 0);
  __syncthreads();

#pragma unroll
  for (int row = 0; row < kChunkLength; ++row) {
    // Rows past the edge stay zero, or the bias would count in a block's amax.
    if (row >= rows) continue;
    const RowStatistics own = statistics[PatchIndex::own().down * kChunkLength + row];
    x.rows[row] = affine.template normalize<In>(x.rows[row], own);
  }
  if (is_local) {
    measure<true, false>(x, parameters.output, shared);
    __syncthreads();
    if (finds_multiplier) find_multiplier(form, true, place, line, shared);
    __syncthreads();
  }
  convert_and_write<true, false, E4M3>(x, parameters.output, tile, shared, staging);
}

}  // namespace

void recast_normalized(const NormRecastJob& job, cudaStream_t stream) {
  const View& x = job.norm.x;
  const Parameters parameters{
      job.norm, TiledView(x), {true, job.form, TileWriter(job.form.codes)}, TileWalk(x.shape, {})};
  visit_float(x.dtype, [&]<typename In>(In) {
    launch(recast_normalized_kernel<In>, parameters.walk.grid(), stream, parameters);
  });
}

}  // namespace octavo::cuda
