// Both gradients of an RMS norm from one read. With n = x * inverse_rms and h = gradient * weight:
//
//   dx = inverse_rms * (h - n * mean(h * n))        dweight = the sum over rows of gradient * n
//
// A thread keeps its columns from row to row, and so sums its share of dweight in registers.
#include "cuda/jobs.h"
#include "cuda/quantize/regular_row.cuh"
#include "cuda/quantize/row_reduction.cuh"

namespace octavo::cuda {
namespace {

using Row = RegularRow<kNormGradientChunks>;
static_assert(kMostNormColumns <= kMaxRowCastThreads * kNormGradientChunks * kChunkLength);

/// A row's second reading comes from the L1 cache, which leaves the registers to the sums.
template <typename In>
__device__ void differentiate(const NormGradientJob& job, const Row& row,
                              Row::Run<float>& weight_gradient, RowReduction<Sum>& row_sum) {
  const RmsNorm& norm = job.norm;
  const Row next = row.below(job.shares, norm.x.shape.rows);
  next.prefetch<In>(norm.x);
  next.prefetch<In>(job.gradient);
  const float inverse_rms = row.exists() ? norm.inverse_rms[row.index()] : 0.0F;

  float along_x = 0;
#pragma unroll
  for (int chunk = 0; chunk < kNormGradientChunks; ++chunk) {
    const Chunk<In> x = row.load_chunk<In>(norm.x, chunk);
    const Chunk<In> gradient = row.load_chunk<In>(job.gradient, chunk);
    const Chunk<In> weight = row.at(0).load_chunk<In>(norm.weight, chunk);
    weight_gradient[chunk] = Chunk<float>::from([&](int i) {
      const float product = gradient[i] * (x[i] * inverse_rms);
      along_x = fmaf(product, norm.weight_offset + weight[i], along_x);
      return weight_gradient[chunk][i] + product;
    });
    // Keeps the next chunk's loads behind this one's work: float32 has no registers for both.
    if constexpr (sizeof(In) == 4) __syncwarp();
  }
  if (job.x_gradient.data == nullptr) return;

  const float mean = row_sum.in_block(along_x) / static_cast<float>(norm.x.shape.columns);
#pragma unroll 1
  for (int chunk = 0; chunk < kNormGradientChunks; ++chunk) {
    const Chunk<In> x = row.load_chunk<In>(norm.x, chunk);
    const Chunk<In> gradient = row.load_chunk<In>(job.gradient, chunk);
    const Chunk<In> weight = row.at(0).load_chunk<In>(norm.weight, chunk);
    const auto x_gradient = Chunk<In>::from([&](int i) {
      const float weighted = gradient[i] * (norm.weight_offset + weight[i]);
      return inverse_rms * fmaf(x[i] * inverse_rms, -mean, weighted);
    });
    row.store_chunk(x_gradient, job.x_gradient, chunk);
  }
}

template <typename In>
__global__ void __launch_bounds__(kMaxRowCastThreads, 1)
    norm_gradient_kernel(const __grid_constant__ NormGradientJob job,
                         const __grid_constant__ RowSpread spread, int turns) {
  // In turns, so that one row's barrier also stands between the uses of the other.
  __shared__ RowReduction<Sum> row_sums[2];
  const Shape shape = job.norm.x.shape;
  const Row share(spread.own(blockIdx.x, kNormGradientChunks), shape.columns);
  auto weight_gradient = share.zeros<float>();

  wait_for_earlier_kernels();
#pragma unroll 1
  for (int turn = 0; turn < turns; ++turn) {
    differentiate<In>(job, share.below(turn * job.shares, shape.rows), weight_gradient,
                      row_sums[turn % 2]);
  }
  if (job.weight_shares.data != nullptr) share.store(weight_gradient, job.weight_shares);
}

}  // namespace

void find_norm_gradient(const NormGradientJob& job, cudaStream_t stream) {
  const RowSpread spread({1, job.shares, job.norm.x.shape.columns}, job.plan);
  visit_float(job.norm.x.dtype, [&]<typename In>(In) {
    launch(norm_gradient_kernel<In>, spread.grid(), stream, job, spread,
           static_cast<int>(ceil_div(job.norm.x.shape.rows, job.shares)));
  });
}

}  // namespace octavo::cuda
