// A block streams through one token's logits. A row is too long for registers, so each thread keeps
// a running maximum and a sum relative to it, and the block merges those once at the end.
#include <limits>

#include "cuda/jobs.h"
#include "cuda/quantize/chunk.cuh"
#include "cuda/quantize/row_reduction.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/loss_jobs.h"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kLoadsInFlight = 4;

/// Maps floats to unsigned integers of the same order, for the warp's reduction instruction.
__device__ std::uint32_t to_ordered(float value) {
  return bits_of(value) ^ (signbit(value) ? ~0U : ~kMagnitudeMask);
}

__device__ float from_ordered(std::uint32_t word) {
  return float_from_bits(word ^ (word > kMagnitudeMask ? ~kMagnitudeMask : ~0U));
}

struct RunningSoftmax {
  /// Finite, or a row that starts with masked logits would give infinity minus infinity.
  float largest = std::numeric_limits<float>::lowest();
  float sum = 0;    ///< of exp(logit - largest); this is where a NaN shows
  float total = 0;  ///< of the logits

  __device__ void raise_to(float value) {
    sum *= exponential(largest - value);
    largest = value;
  }

  /// Adds the first `count` values.
  template <bool Caps>
  __device__ void add(const Chunk<Float16>& chunk, LogitTransform transform, int count) {
    float logits[kChunkLength];
    float highest = largest;
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) {
      logits[i] = transform.apply<Caps>(chunk[i]).value;
      if (i < count) highest = fmaxf(highest, logits[i]);
    }
    raise_to(highest);
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) {
      if (i >= count) break;
      sum += exponential(logits[i] - largest);
      total += logits[i];
    }
  }
};

template <bool Caps>
__device__ RunningSoftmax scan_row(const Float16* row, int columns, LogitTransform transform) {
  const int chunks = columns / kChunkLength;
  const auto load = [&](int chunk) {
    return Chunk<Float16>::load_aligned(row + chunk * kChunkLength);
  };
  RunningSoftmax own;
#pragma unroll 1
  for (int first = static_cast<int>(threadIdx.x); first < chunks;
       first += kLoadsInFlight * kThreads) {
    Chunk<Float16> loaded[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads < chunks) loaded[i] = load(first + i * kThreads);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + i * kThreads < chunks) own.add<Caps>(loaded[i], transform, kChunkLength);
    }
  }
  const int rest = columns % kChunkLength;
  if (threadIdx.x == kThreads - 1 && rest > 0) own.add<Caps>(load(chunks), transform, rest);
  return own;
}

template <bool Caps>
__global__ void __launch_bounds__(kThreads)
    find_token_losses_kernel(const __grid_constant__ TokenLossJob job) {
  __shared__ RowReduction<Largest> row_largest;
  __shared__ RowReduction<Sum> row_sum;
  __shared__ RowReduction<Sum> row_total;
  const Logits& logits = job.logits;
  const std::int64_t row = blockIdx.x;
  const Float16* const values = logits.values.at<Float16>(0, row, 0);
  const auto vocabulary = static_cast<int>(logits.values.shape.columns);

  wait_for_earlier_kernels();
  if (job.ignores(row)) {
    if (threadIdx.x == 0) job.write(row, TokenSoftmax::ignored(), 0);
    return;
  }
  RunningSoftmax own = scan_row<Caps>(values, vocabulary, logits.transform);
  own.raise_to(from_ordered(row_largest.in_block(to_ordered(own.largest))));
  const float sum = row_sum.in_block(own.sum);
  const float mean = row_total.in_block(own.total) / static_cast<float>(vocabulary);
  if (threadIdx.x != 0) return;
  const TokenSoftmax softmax = job.softmax(row, own.largest, sum);
  const float target = logits.transform.apply<Caps>(to_float(values[softmax.target])).value;
  job.write(row, softmax, softmax.loss(target, mean, logits.smoothing));
}

}  // namespace

void find_token_losses(const TokenLossJob& job, cudaStream_t stream) {
  job.logits.transform.visit([&]<bool Caps>() {
    launch(find_token_losses_kernel<Caps>,
           {.blocks = job.logits.values.shape.rows, .threads = kThreads}, stream, job);
  });
}

}  // namespace octavo::cuda
