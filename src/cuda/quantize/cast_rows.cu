// Casts by rows in one pass: a row stays in its threads' registers between its amax and its cast.
// Thread t of a row's T holds chunks t, t + T, t + 2T and so on, so that accesses coalesce.
#include "cuda/jobs.h"
#include "cuda/ptx/warp.cuh"
#include "cuda/quantize/chunk.cuh"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/layout.h"

namespace octavo::cuda {
namespace {

/// As bits of a float32. Magnitudes compare as integers, two at a time where they have 16 bits.
template <typename In, int Count>
__device__ std::uint32_t largest_magnitude(const Chunk<In> (&chunks)[Count]) {
  constexpr bool kPairs = sizeof(In) == 2;
  std::uint32_t largest = 0;
#pragma unroll
  for (const Chunk<In>& chunk : chunks) {
#pragma unroll
    for (const std::uint32_t word : chunk.words) {
      largest = kPairs ? __vmaxu2(largest, word & 0x7FFF7FFF) : max(largest, word & kMagnitudeMask);
    }
  }
  if constexpr (kPairs) {
    return magnitude_bits(
        to_float(In{static_cast<std::uint16_t>(max(largest >> 16, largest & 0xFFFF))}));
  } else {
    return largest;
  }
}

__device__ std::uint32_t largest_in_row(std::uint32_t own) {
  if (blockDim.x < kWarpThreads) {
    for (unsigned distance = blockDim.x / 2; distance > 0; distance /= 2) {
      own = max(own, __shfl_xor_sync(kWholeWarp, own, static_cast<int>(distance)));
    }
    return own;
  }
  own = __reduce_max_sync(kWholeWarp, own);
  if (blockDim.x == kWarpThreads) return own;

  __shared__ std::uint32_t warp_largest[kMaxRowCastThreads / kWarpThreads];
  const unsigned warps = blockDim.x / kWarpThreads;
  const unsigned lane = threadIdx.x % kWarpThreads;
  std::uint32_t* const row = &warp_largest[threadIdx.y * warps];
  if (lane == 0) row[threadIdx.x / kWarpThreads] = own;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, lane < warps ? row[lane] : 0);
}

template <typename In, Fp8 Out, int Count>
__global__ void __launch_bounds__(kMaxRowCastThreads)
    cast_rows_kernel(const __grid_constant__ RowCastJob job) {
  const View& x = job.x;
  const std::int64_t stacked_row = std::int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const std::int64_t batch = x.shape.batches > 1 ? stacked_row / x.shape.rows : 0;
  const std::int64_t row = stacked_row - batch * x.shape.rows;
  // Threads past the last row still take part in the shuffles and the barrier.
  const bool has_row = batch < x.shape.batches && row < x.shape.rows;
  const int first = static_cast<int>(threadIdx.x) * kChunkLength;
  const int spacing = static_cast<int>(blockDim.x) * kChunkLength;
  const int remaining = has_row ? static_cast<int>(x.shape.columns) - first : 0;
  const In* const from = x.at<const In>(batch, row, first);
  Out* const to = job.form.codes.at<Out>(batch, row, 0) + first;

  wait_for_earlier_kernels();
  reset_counters(job.reset);
  Chunk<In> chunks[Count];
  if (x.strides.column == 1 && x.shape.columns % kChunkLength == 0 && Chunk<In>::is_aligned(from)) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      if (i * spacing < remaining) chunks[i] = Chunk<In>::load_aligned(from + i * spacing);
    }
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      chunks[i] = Chunk<In>::gather(from + i * spacing * x.strides.column, x.strides.column,
                                    remaining - i * spacing);
    }
  }

  const Scaling scaling = job.form.rule(float_from_bits(largest_in_row(largest_magnitude(chunks))));
  if (has_row && threadIdx.x == 0) *job.form.scales.at(batch, row, 0) = scaling.scale;
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (i * spacing >= remaining) break;
    Chunk<Out>::from([&](int column) {
      return chunks[i][column] * scaling.multiplier;
    }).store(to + i * spacing, remaining - i * spacing);
  }
}

}  // namespace

void cast_rows(const RowCastJob& job, cudaStream_t stream) {
  const RowCastPlan& plan = job.plan;
  const Grid grid{.blocks = ceil_div(job.x.shape.batches * job.x.shape.rows, plan.rows_per_block),
                  .threads = dim3(plan.threads_per_row, plan.rows_per_block)};
  visit_float(job.x.dtype, [&]<typename In>(In) {
    visit_fp8(job.form.codes.dtype, [&]<typename Out>(Out) {
      constexpr int kMost = kMaxRowCastBytesPerThread / sizeof(Chunk<In>);
      launch(plan.chunks_per_thread == kMost ? cast_rows_kernel<In, Out, kMost>
                                             : cast_rows_kernel<In, Out, kMost / 2>,
             grid, stream, job);
    });
  });
}

}  // namespace octavo::cuda
