// The tile cast with the backward pass of a gated product before it. Three tiles go in, and three
// come out, which take the cast's registers in turn while the others wait in shared memory.
#include <span>

#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/parked_tile.cuh"
#include "cuda/quantize/tile_forms.cuh"

namespace octavo::cuda {
namespace {

constexpr int kResults = 3;

struct Result {
  TileForms forms;
  View values;

  explicit Result(const TileOutputs& outputs)
      : forms(std::span(outputs.forms.data(), outputs.form_count), outputs.tile_column_sums),
        values(outputs.values) {}
};

struct Parameters {
  TiledView gate;
  TiledView up;
  TiledView gradient;
  Result results[kResults];  ///< the product, the gate's gradient, the up projection's
  CounterReset reset;
  TileWalk walk;
  const float* row_weights;
  float* row_weight_shares;
  const int* choice_of_row;
};

template <typename In>
struct SharedMemory {
  TileFormsMemory cast;
  ParkedTile<In> parked[kResults - 1];
  TileLines row_weights;

  /// Borrowed before the first cast. One more would leave no room for a second block.
  __device__ LineReduction& row_weight_shares() { return cast.rows.amax; }
};

/// Leaves the product in `x`, which held the gate, and the two gradients where their inputs were.
template <typename In, Activation Kind, bool Weighted>
__device__ void differentiate(Patch<In>& x, SharedMemory<In>& shared) {
  const auto [down, across] = PatchIndex::own();
  // Each turn of the loop moves all of x. More rows to a turn would spill.
#pragma unroll 2
  for (int row = 0; row < kChunkLength; ++row) {
    const Chunk<In> up = shared.parked[0].get(row);
    const Chunk<In> unweighted = shared.parked[1].get(row);
    const int line = down * kChunkLength + row;
    const float weight = Weighted ? shared.row_weights[line] : 1.0F;
    Activated gate[kChunkLength];
    float gradient[kChunkLength];
    float share = 0;
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) {
      gate[i] = activate<Kind>(x.rows[0][i]);
      gradient[i] = unweighted[i] * weight;
      share = fmaf(unweighted[i], gate[i].value * up[i], share);
    }
    if constexpr (Weighted) shared.row_weight_shares().put_line(line, across, share);
    x.push_back(Chunk<In>::from([&](int i) { return gate[i].value * up[i] * weight; }));
    shared.parked[0].put(
        row, Chunk<In>::from([&](int i) { return gradient[i] * up[i] * gate[i].slope; }));
    shared.parked[1].put(row, Chunk<In>::from([&](int i) { return gradient[i] * gate[i].value; }));
  }
}

/// The same without an up projection.
template <typename In, Activation Kind>
__device__ void differentiate_ungated(Patch<In>& x, SharedMemory<In>& shared) {
#pragma unroll
  for (int row = 0; row < kChunkLength; ++row) {
    const Chunk<In> gradient = shared.parked[1].get(row);
    const auto activated = [&](int i) { return activate<Kind>(x.rows[row][i]); };
    shared.parked[0].put(row, Chunk<In>::from([&](int i) {
                           return activated(i).slope == 0 ? 0 : gradient[i] * activated(i).slope;
                         }));
    x.rows[row] = Chunk<In>::from([&](int i) { return activated(i).value; });
  }
}

template <typename In, Activation Kind, bool Grouped>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 2 : 1)
    cast_gated_gradient_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(16) std::uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<In>*>(shared_bytes);
  constexpr bool kHasUp = is_gated(Kind);
  const Shape shape = parameters.walk.shape();

  wait_for_earlier_kernels();
  const TilePlace tile = parameters.walk.own<Grouped>();
  const TilePlace later = parameters.walk.ahead<Grouped>();
  reset_counters(parameters.reset);
  if (Grouped && !tile.exists()) return;
  Patch<In> x = Patch<In>::template load<true>(tile.clip(parameters.gate), tile.read);
  if (kHasUp) shared.parked[0].start_loading(tile.clip(parameters.up).view, tile.read);
  shared.parked[1].start_loading(tile.clip(parameters.gradient).view, tile.read);
  Patch<In>::prefetch(later.clip(parameters.gate), later.read);
  if (kHasUp) Patch<In>::prefetch(later.clip(parameters.up), later.read);
  Patch<In>::prefetch(later.clip(parameters.gradient), later.read);

  const int line = static_cast<int>(threadIdx.x);
  const std::int64_t row = tile.read.row + line;
  const bool has_row = Grouped && line < kTileLength && row < tile.rows_end;
  const int choice =
      has_row && parameters.row_weight_shares != nullptr ? parameters.choice_of_row[row] : -1;
  if constexpr (Grouped) {
    if (line < kTileLength) shared.row_weights[line] = has_row ? parameters.row_weights[row] : 0.0F;
    __syncthreads();
  }
  ptx::wait_for_own_copies();
  if constexpr (kHasUp) {
    differentiate<In, Kind, Grouped>(x, shared);
  } else {
    differentiate_ungated<In, Kind>(x, shared);
  }
  if constexpr (Grouped) {
    __syncthreads();
    if (choice >= 0) {
      parameters.row_weight_shares[tile.read.column / kTileLength * shape.rows + choice] =
          shared.row_weight_shares().sum(line);
    }
  }

  float next_fold = parameters.results[0].forms.fetch_fold(tile);
#pragma unroll 1
  for (int turn = 0;; ++turn) {
    const Result& result = parameters.results[turn];
    const bool is_last = turn == (kHasUp ? kResults - 1 : kResults - 2);
    const float fold = next_fold;
    if (!is_last) next_fold = parameters.results[turn + 1].forms.fetch_fold(tile);
    if (!Grouped && result.values.data != nullptr) x.store(result.values, tile.read);
    result.forms.make<E4M3>(x, fold, shape, tile, shared.cast);
    if (is_last) return;
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) x.rows[row] = shared.parked[turn].get(row);
    __syncthreads();
  }
}

}  // namespace

void cast_gated_gradient(const GatedGradientJob& job, cudaStream_t stream) {
  const Parameters parameters{
      TiledView(job.source.gate),
      TiledView(job.source.up),
      TiledView(job.gradient),
      {Result(job.product), Result(job.gate_gradient), Result(job.up_gradient)},
      job.reset,
      TileWalk(job.gradient.shape, job.groups),
      job.source.row_weights,
      job.row_weight_shares,
      job.choice_of_row};
  visit_float(job.gradient.dtype, [&]<typename In>(In) {
    visit_activation(job.source.activation, [&]<Activation Kind>() {
      launch(job.groups ? cast_gated_gradient_kernel<In, Kind, is_gated(Kind)>
                        : cast_gated_gradient_kernel<In, Kind, false>,
             {.blocks = parameters.walk.order().tiles(),
              .threads = kTileThreads,
              .shared_bytes = sizeof(SharedMemory<In>)},
             stream, parameters);
    });
  });
}

}  // namespace octavo::cuda
