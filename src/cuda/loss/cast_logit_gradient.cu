// The tile cast with the gradient of cross-entropy before it. The tokens' softmaxes are known by
// then, so a tile needs nothing from its neighbours, and the gradient is stored only in FP8.
#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/gradient_forms.cuh"
#include "cuda/runtime/architecture.cuh"
#include "plan/loss_jobs.h"

namespace octavo::cuda {
namespace {

template <typename Forms>
struct Parameters {
  Logits logits;
  TiledView values;
  Forms forms;
  CounterReset reset;
  TileWalk walk;
};

/// `columns` of the patch lie in the vocabulary, from `first_column` on.
template <bool Caps>
__device__ Patch<BFloat16> differentiate(const Patch<Float16>& x, const Logits& logits,
                                         const TokenSoftmax* softmaxes, int first_column,
                                         int columns) {
  Patch<BFloat16> gradient;
#pragma unroll
  for (int row = 0; row < kChunkLength; ++row) {
    const TokenSoftmax softmax = softmaxes[row];
    const int target = softmax.target - first_column;
    gradient.rows[row] = Chunk<BFloat16>::from([&](int i) {
      return softmax.gradient(logits.transform.apply<Caps>(x.rows[row][i]), i == target,
                              logits.smoothing);
    });
    gradient.rows[row].keep_first(softmax.is_ignored() ? 0 : columns);
  }
  return gradient;
}

/// The tanh of a cap takes the registers of a third block. Only Hopper has shared memory for one.
template <bool Caps, typename Forms>
__global__ void __launch_bounds__(kTileThreads, Caps || !kCompilesForHopper ? 2 : 3)
    cast_logit_gradient_kernel(const __grid_constant__ Parameters<Forms> parameters) {
  __shared__ TileFormsMemory shared;
  __shared__ TokenSoftmax softmaxes[kTileLength];
  const Shape shape = parameters.walk.shape();
  const TilePlace tile = parameters.walk.template own<false>();
  const auto first_column = static_cast<int>(PatchIndex::own().origin(tile.read).column);

  wait_for_earlier_kernels();
  const Patch<Float16> x = Patch<Float16>::load<true>(parameters.values, tile.read);
  Patch<Float16>::prefetch(parameters.values, parameters.walk.template ahead<false>().read);
  reset_counters(parameters.reset);
  if (threadIdx.x < kTileLength) {
    // Rows below the chunk count as ignored, and so come out as zeros.
    const std::int64_t row = tile.read.row + threadIdx.x;
    softmaxes[threadIdx.x] =
        row < shape.rows ? parameters.logits.softmaxes[row] : TokenSoftmax::ignored();
  }
  const float fold = parameters.forms.fetch_fold(tile);
  __syncthreads();

  Patch<BFloat16> gradient =
      differentiate<Caps>(x, parameters.logits, &softmaxes[PatchIndex::own().down * kChunkLength],
                          first_column, count_inside(first_column, shape.columns, kChunkLength));
  parameters.forms.template make<E4M3>(gradient, fold, shape, tile, shared);
}

template <typename Forms>
void launch_with(const Forms& forms, const LogitGradientJob& job, cudaStream_t stream) {
  const View& values = job.logits.values;
  const Parameters<Forms> parameters{job.logits, TiledView(values), forms, job.reset,
                                     TileWalk(values.shape, {})};
  job.logits.transform.visit([&]<bool Caps>() {
    launch(cast_logit_gradient_kernel<Caps, Forms>, parameters.walk.grid(), stream, parameters);
  });
}

}  // namespace

void cast_logit_gradient(const LogitGradientJob& job, cudaStream_t stream) {
  if (GradientForms::suits(DType::bfloat16, job.forms, job.tile_column_sums)) {
    return launch_with(GradientForms(job.forms), job, stream);
  }
  launch_with(TileForms(job.forms, job.tile_column_sums), job, stream);
}

}  // namespace octavo::cuda
