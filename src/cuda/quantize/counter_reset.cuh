#pragma once

#include "plan/cast_jobs.h"

namespace octavo::cuda {

__device__ inline void reset_counters(const CounterReset& reset) {
  if (blockIdx.x != 0 || threadIdx.x != 0 || threadIdx.y != 0) return;
#pragma unroll 1
  for (int i = 0; i < reset.count; ++i) reset.counters[i] = 0;
}

}  // namespace octavo::cuda
