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
  CastOrder order;
};

template <typename In>
struct SharedMemory {
  TileFormsMemory cast;
  ParkedTile<In> parked[kResults - 1];
};

template <typename In, Activation Kind>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 2 : 1)
    cast_gated_gradient_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(16) std::uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<In>*>(shared_bytes);
  const Element tile = parameters.order.origin(blockIdx.x);

  wait_for_earlier_kernels();
  Patch<In> x = Patch<In>::template load<true>(parameters.gate, tile);
  shared.parked[0].start_loading(parameters.up.view, tile);
  shared.parked[1].start_loading(parameters.gradient.view, tile);
  Patch<In>::prefetch(parameters.gate, parameters.order);
  Patch<In>::prefetch(parameters.up, parameters.order);
  Patch<In>::prefetch(parameters.gradient, parameters.order);
  reset_counters(parameters.reset);
  ptx::wait_for_own_copies();

#pragma unroll 1
  for (int row = 0; row < kChunkLength; ++row) {
    const Chunk<In> up = shared.parked[0].get(row);
    const Chunk<In> gradient = shared.parked[1].get(row);
    Activated gate[kChunkLength];
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) gate[i] = activate<Kind>(x.rows[0][i]);
    x.push_back(Chunk<In>::from([&](int i) { return gate[i].value * up[i]; }));
    shared.parked[0].put(
        row, Chunk<In>::from([&](int i) { return gradient[i] * up[i] * gate[i].slope; }));
    shared.parked[1].put(row, Chunk<In>::from([&](int i) { return gradient[i] * gate[i].value; }));
  }

#pragma unroll 1
  for (int turn = 0;; ++turn) {
    const Result& result = parameters.results[turn];
    if (result.values.data != nullptr) x.store(result.values, tile);
    result.forms.make<E4M3>(x, parameters.gate.view.shape, tile, shared.cast);
    if (turn == kResults - 1) return;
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
      CastOrder(job.gradient.shape)};
  visit_float(job.gradient.dtype, [&]<typename In>(In) {
    visit_activation(job.source.activation, [&]<Activation Kind>() {
      launch(cast_gated_gradient_kernel<In, Kind>,
             {.blocks = parameters.order.tiles(),
              .threads = kTileThreads,
              .shared_bytes = sizeof(SharedMemory<In>)},
             stream, parameters);
    });
  });
}

}  // namespace octavo::cuda
