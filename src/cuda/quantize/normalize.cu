// A norm whose result is stored, or added to a residual, and not cast.
#include "cuda/jobs.h"
#include "cuda/quantize/row_norm.cuh"

namespace octavo::cuda {
namespace {

template <typename Config>
__global__ void __launch_bounds__(kMaxRowCastThreads, 1)
    normalize_kernel(const __grid_constant__ NormJob job,
                     const __grid_constant__ RowSpread spread) {
  using In = Config::In;
  using Other = Config::Other;
  constexpr int kChunks = kFusedBytesPerThread / sizeof(Chunk<In>);
  const RowNorm& norm = job.norm;
  const RegularRow<kChunks> row(spread.own(blockIdx.x, kChunks), norm.x.shape.columns);
  const bool has_residual = job.residual.data != nullptr;

  wait_for_earlier_kernels();
  auto x = row.template load<In>(norm.x);
  // The residual travels beside x, but waits in L2, where it takes no registers.
  if (has_residual) row.template prefetch<Other>(job.residual);
  const RowStatistics statistics = measure_row<Config::kIsBasic>(norm, row, x);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; ++chunk) {
    if (!row.has_chunk(chunk)) return;
    const Affine<Config> affine(norm, row.column_of(chunk), /*exists=*/true);
    Chunk<float> y = affine.template normalize<float>(x[chunk], statistics);
    if (has_residual) {
      const auto residual = row.template load_chunk<Other>(job.residual, chunk);
      y = Chunk<float>::from([&](int i) { return fmaf(y[i], job.multiplier, residual[i]); });
    }
    row.template store_rounded<Other>(y, job.out, chunk);
  }
}

}  // namespace

void normalize(const NormJob& job, cudaStream_t stream) {
  const RowSpread spread(job.norm.x.shape, job.plan);
  visit_norm(job.norm, {job.residual, job.out}, [&]<typename Config>(Config) {
    launch(normalize_kernel<Config>, spread.grid(), stream, job, spread);
  });
}

}  // namespace octavo::cuda
