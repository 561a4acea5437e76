// One block adds up the losses. They are few, and without atomics the sum is deterministic.
#include "cuda/jobs.h"
#include "cuda/runtime/launch.cuh"
#include "plan/loss_jobs.h"

namespace octavo::cuda {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads)
    sum_losses_kernel(const __grid_constant__ LossSumJob job) {
  __shared__ double sums[kThreads];
  __shared__ double counts[kThreads];
  const Targets& targets = job.targets;
  const std::uint32_t own = threadIdx.x;
  double sum = 0;
  double count = 0;

  wait_for_earlier_kernels();
#pragma unroll 4
  for (std::int64_t token = own; token < targets.classes.count; token += kThreads) {
    sum += job.losses[token];
    count += targets.classes[token] == targets.ignored ? 0 : 1;
  }
  for (std::uint32_t half = kThreads / 2; half > 0; half /= 2) {
    if (own >= half && own < 2 * half) {
      sums[own] = sum;
      counts[own] = count;
    }
    __syncthreads();
    if (own < half) {
      sum += sums[own + half];
      count += counts[own + half];
    }
  }
  if (own == 0) job.write(sum, count);
}

}  // namespace

void sum_losses(const LossSumJob& job, cudaStream_t stream) {
  launch(sum_losses_kernel, {.threads = kThreads}, stream, job);
}

}  // namespace octavo::cuda
