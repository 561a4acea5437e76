// The backward pass of a gated product, fused into the tile cast. It reads three tiles and computes
// three. Those are cast from registers one at a time, while the others wait in shared memory.
#include <span>

#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/shared_tile.cuh"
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
  Activation activation;
  CounterReset reset;
  TileWalk walk;
  const float* row_weights;
  float* row_weight_shares;
  const int* choice_of_row;
};

template <typename In>
struct SharedMemory {
  TileFormsMemory cast;
  SharedTile<In> tiles[kResults - 1];
  TileLines row_weights;

  /// Borrows the cast's reduction before the first cast. One of its own would leave no shared
  /// memory for a second block.
  __device__ LineReduction& row_weight_shares() { return cast.rows.amax; }
};

/// Replaces the gate in `x` with the product, and the two tiles in shared memory with the gradients
/// of gate and up.
template <typename In, Activation Kind, bool Weighted>
__device__ void differentiate(Patch<In>& x, SharedMemory<In>& shared) {
  const auto [down, across] = PatchIndex::own();
  // Each iteration shifts all of x by a row. More rows in one iteration would spill registers.
#pragma unroll 2
  for (int row = 0; row < kChunkLength; ++row) {
    const Chunk<In> up = shared.tiles[0].get(row);
    const Chunk<In> unweighted = shared.tiles[1].get(row);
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
    shared.tiles[0].put(row, Chunk<In>::from([&](int i) {
                          return backpropagate<Kind>(gradient[i] * up[i], gate[i].slope);
                        }));
    shared.tiles[1].put(row, Chunk<In>::from([&](int i) { return gradient[i] * gate[i].value; }));
  }
}

/// As `differentiate`, for an activation without an up projection.
template <typename In, Activation Kind>
__device__ void differentiate_ungated(Patch<In>& x, SharedMemory<In>& shared) {
#pragma unroll 2
  for (int row = 0; row < kChunkLength; ++row) {
    const Chunk<In> gradient = shared.tiles[1].get(row);
    Activated activated[kChunkLength];
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) activated[i] = activate<Kind>(x.rows[0][i]);
    const auto of_input = [&](int i) {
      return backpropagate<Kind>(gradient[i], activated[i].slope);
    };
    shared.tiles[0].put(row, Chunk<In>::from(of_input));
    x.push_back(Chunk<In>::from([&](int i) { return activated[i].value; }));
  }
}

/// The activation is a branch and not an instance, because it is a small part of the code.
template <typename In, bool HasUp, bool Grouped>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 2 : 1)
    cast_gated_gradient_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(16) std::uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<In>*>(shared_bytes);
  const Shape shape = parameters.walk.shape();

  wait_for_earlier_kernels();
  const TilePlace tile = parameters.walk.own<Grouped>();
  const TilePlace later = parameters.walk.ahead<Grouped>();
  reset_counters(parameters.reset);
  if (Grouped && !tile.exists()) return;
  Patch<In> x = Patch<In>::template load<true>(tile.clip(parameters.gate), tile.read);
  if (HasUp) shared.tiles[0].start_loading(tile.clip(parameters.up).view, tile.read);
  shared.tiles[1].start_loading(tile.clip(parameters.gradient).view, tile.read);
  Patch<In>::prefetch(later.clip(parameters.gate), later.read);
  if (HasUp) Patch<In>::prefetch(later.clip(parameters.up), later.read);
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
  ptx::cp_async_wait_all();
  visit_activation(parameters.activation, [&]<Activation Kind>() {
    if constexpr (HasUp) {
      differentiate<In, Kind, Grouped>(x, shared);
    } else {
      differentiate_ungated<In, Kind>(x, shared);
    }
  });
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
    const bool is_last = turn == (HasUp ? kResults - 1 : kResults - 2);
    const float fold = next_fold;
    if (!is_last) next_fold = parameters.results[turn + 1].forms.fetch_fold(tile);
    if (!Grouped && result.values.data != nullptr) x.store(result.values, tile.read);
    result.forms.make<E4M3>(x, fold, shape, tile, shared.cast);
    if (is_last) return;
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) x.rows[row] = shared.tiles[turn].get(row);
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
      job.source.activation,
      job.reset,
      TileWalk(job.gradient.shape, job.groups),
      job.source.row_weights,
      job.row_weight_shares,
      job.choice_of_row};
  visit_float(job.gradient.dtype, [&]<typename In>(In) {
    auto* const dense = job.source.has_up() ? cast_gated_gradient_kernel<In, true, false>
                                            : cast_gated_gradient_kernel<In, false, false>;
    launch(job.groups ? cast_gated_gradient_kernel<In, true, true> : dense,
           {.blocks = parameters.walk.order().tiles(),
            .threads = kTileThreads,
            .shared_bytes = sizeof(SharedMemory<In>)},
           stream, parameters);
  });
}

}  // namespace octavo::cuda
