#include "cuda/gemm/sum_splits.h"
#include "cuda/runtime/launch.cuh"
#include "numerics/formats.h"
#include "plan/divisor.h"
#include "plan/layout.h"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 256;
static_assert(kPartialSumColumns * sizeof(float) == sizeof(float4));

struct Parameters {
  const float4* partial_sums;
  int splits;
  std::uint32_t split_pieces;
  Divisor row_pieces;
  View out;
  bool adds_to_out;
};

template <typename Out>
__global__ void sum_splits_kernel(const __grid_constant__ Parameters parameters) {
  const std::uint32_t piece = blockIdx.x * kThreads + threadIdx.x;
  const std::uint32_t column = parameters.row_pieces.remainder(piece) * kPartialSumColumns;
  Out* const to = parameters.out.at<Out>(0, parameters.row_pieces.quotient(piece), column);
  wait_for_earlier_kernels();
  if (piece >= parameters.split_pieces) return;

  float sums[kPartialSumColumns] = {};
  const float4* from = parameters.partial_sums + piece;
#pragma unroll 4
  for (int split = 0; split < parameters.splits; ++split, from += parameters.split_pieces) {
    const float4 part = *from;
    sums[0] += part.x;
    sums[1] += part.y;
    sums[2] += part.z;
    sums[3] += part.w;
  }
#pragma unroll
  for (int i = 0; i < kPartialSumColumns; ++i) {
    if (column + i >= parameters.out.shape.columns) return;
    const Out sum = from_float<Out>(sums[i]);
    Out& out = to[i * parameters.out.strides.column];
    out = parameters.adds_to_out ? from_float<Out>(to_float(out) + to_float(sum)) : sum;
  }
}

}  // namespace

void sum_splits(const GemmJob& job, cudaStream_t stream) {
  // Only an output of less than one wave is split, so 32 bits are plenty.
  const Shape shape = job.partial_sums.shape;
  const auto row_pieces = static_cast<std::uint32_t>(shape.columns / kPartialSumColumns);
  const Parameters parameters{static_cast<const float4*>(job.partial_sums.data),
                              job.plan.splits,
                              static_cast<std::uint32_t>(shape.rows) * row_pieces,
                              Divisor(row_pieces),
                              job.out,
                              job.adds_to_out};
  visit_float(job.out.dtype, [&]<typename Out>(Out) {
    launch(sum_splits_kernel<Out>,
           {.blocks = ceil_div(parameters.split_pieces, kThreads), .threads = kThreads}, stream,
           parameters);
  });
}

}  // namespace octavo::cuda
