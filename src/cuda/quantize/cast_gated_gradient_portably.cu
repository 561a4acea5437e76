// The backward pass of a gated product, for cards whose shared memory has no room for the tiles
// that wait in cast_gated_gradient.cu. A block computes and casts its results one at a time, and
// reads the inputs again for each, from the cache. Such cards have arithmetic to spare for that.
#include <array>

#include "cuda/portable_jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/gate_gradient.cuh"
#include "cuda/quantize/tile_forms.cuh"

namespace octavo::cuda {
namespace {

enum Turn : std::uint8_t { kProduct, kGateGradient, kUpGradient, kTurns };

struct Parameters {
  GatedProduct source;
  TiledView gate;
  TiledView up;
  TiledView gradient;
  std::array<TileForms, kTurns> forms;
  std::array<View, kTurns> values;
  std::array<bool, kTurns> is_wanted;
  CounterReset reset;
  TileWalk walk;
  bool is_grouped;
  float* row_weight_shares;
  const int* choice_of_row;
};

/// Replaces the gate in `x` with one of the results. With the product, `shares` gets each row's
/// share of its weight's gradient.
template <typename In, Activation Kind>
__device__ void compute(const Parameters& parameters, const TilePlace& tile, int turn, Patch<In>& x,
                        LineReduction& shares) {
  const auto [down, across] = PatchIndex::own();
  const Element at = PatchIndex::own().origin(tile.read);
  const int inside = rows_inside(tile.clip(parameters.gate).view, at);
  // Each iteration shifts all of x by a row.
#pragma unroll 2
  for (int row = 0; row < kChunkLength; ++row) {
    const auto load = [&](const View& view) {
      const In* const from = view.at<const In>(at.batch, at.row + row, 0) + at.column;
      return row < inside ? Chunk<In>::load_aligned(from) : Chunk<In>{};
    };
    const Chunk<In> up = parameters.source.has_up() ? load(parameters.up.view)
                                                    : Chunk<In>::from([](int) { return 1.0F; });
    const Chunk<In> gradient = load(parameters.gradient.view);
    const float weight =
        tile.is_grouped && row < inside ? parameters.source.row_weights[at.row + row] : 1.0F;
    float results[kChunkLength];
    float share = 0;
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) {
      const GateResults all =
          differentiate_gate<Kind>(x.rows[0][i], up[i], gradient[i], weight, share);
      results[i] = turn == kProduct        ? all.product
                   : turn == kGateGradient ? all.gate_gradient
                                           : all.up_gradient;
    }
    if (turn == kProduct) shares.put_line(down * kChunkLength + row, across, share);
    x.push_back(Chunk<In>::from([&](int i) { return results[i]; }));
  }
}

__device__ void write_weight_shares(const Parameters& parameters, const TilePlace& tile,
                                    LineReduction& shares) {
  const int line = static_cast<int>(threadIdx.x);
  const std::int64_t row = tile.read.row + line;
  __syncthreads();
  if (line >= kTileLength || row >= tile.rows_end) return;
  const int choice = parameters.choice_of_row[row];
  if (choice < 0) return;
  parameters
      .row_weight_shares[tile.read.column / kTileLength * parameters.walk.shape().rows + choice] =
      shares.sum(line);
}

template <typename In>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 2 : 1)
    cast_gated_gradient_portably_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ TileFormsMemory shared;
  // The shares borrow the cast's reduction before its first use.
  LineReduction& shares = shared.rows.amax;

  wait_for_earlier_kernels();
  const TilePlace tile =
      parameters.is_grouped ? parameters.walk.own<true>() : parameters.walk.own<false>();
  reset_counters(parameters.reset);
  if (!tile.exists()) return;
  if (parameters.source.has_up()) Patch<In>::prefetch(tile.clip(parameters.up), tile.read);
  Patch<In>::prefetch(tile.clip(parameters.gradient), tile.read);

#pragma unroll 1
  for (int turn = 0; turn < kTurns; ++turn) {
    const bool finds_shares = turn == kProduct && parameters.row_weight_shares != nullptr;
    if (!parameters.is_wanted[turn] && !finds_shares) continue;
    const float fold = parameters.forms[turn].fetch_fold(tile);
    Patch<In> x = Patch<In>::template load<true>(tile.clip(parameters.gate), tile.read);
    visit_activation(parameters.source.activation, [&]<Activation Kind>() {
      compute<In, Kind>(parameters, tile, turn, x, shares);
    });
    if (finds_shares) write_weight_shares(parameters, tile, shares);
    if (parameters.values[turn].data != nullptr) x.store(parameters.values[turn], tile.read);
    parameters.forms[turn].make<E4M3>(x, fold, parameters.walk.shape(), tile, shared);
    __syncthreads();
  }
}

TileForms forms_of(const TileOutputs& outputs) { return {outputs.forms, outputs.tile_column_sums}; }

bool is_wanted(const TileOutputs& outputs) {
  return outputs.is_cast() || outputs.values.data != nullptr;
}

}  // namespace

void cast_gated_gradient_portably(const GatedGradientJob& job, cudaStream_t stream) {
  const Parameters parameters{
      job.source,
      TiledView(job.source.gate),
      TiledView(job.source.up),
      TiledView(job.gradient),
      {forms_of(job.product), forms_of(job.gate_gradient), forms_of(job.up_gradient)},
      {job.product.values, job.gate_gradient.values, job.up_gradient.values},
      {is_wanted(job.product), is_wanted(job.gate_gradient),
       job.source.has_up() && is_wanted(job.up_gradient)},
      job.reset,
      TileWalk(job.gradient.shape, job.groups),
      static_cast<bool>(job.groups),
      job.row_weight_shares,
      job.choice_of_row};
  visit_float(job.gradient.dtype, [&]<typename In>(In) {
    launch(cast_gated_gradient_portably_kernel<In>, parameters.walk.grid(), stream, parameters);
  });
}

}  // namespace octavo::cuda
