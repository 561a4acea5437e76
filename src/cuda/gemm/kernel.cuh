// The GEMM skeleton: one persistent block for each multiprocessor, whose warps have fixed roles.
//
//   scheduler       --tile_ring-->   every other warp of the cluster
//   operand loader  --stage_ring-->  main loop, in two consumer warpgroups
//   scale loader    --scale_ring-->  main loop
//   courier        <--output_ring--> epilogue, in the same warps
#pragma once

#include "cuda/gemm/courier.cuh"
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/loaders.cuh"
#include "cuda/gemm/main_loop.cuh"
#include "cuda/gemm/tile_queue.cuh"

namespace octavo::cuda::gemm {

enum ProducerRole : std::uint8_t { kOperandLoader, kScaleLoader, kCourier, kScheduler };

template <typename Config>
__device__ void set_up(const Parameters& parameters, SharedMemory<Config>& shared) {
  const int blocks = parameters.job.plan.cluster_size;
  if (threadIdx.x == 0) {
    constexpr int kScaleLoaders = Config::kHasStepScales ? 1 : 0;
    shared.tile_ring.init(1, (kConsumerWarps + 2 + kScaleLoaders) * blocks);
    shared.stage_ring.init(1, kConsumerWarps * blocks);
    shared.scale_ring.init(kWarpThreads);
    shared.output_ring.init(2 * kWarpThreads);
    ptx::publish_barriers();
  } else if (threadIdx.x == kWarpThreads) {
    if (parameters.job.a.shape.columns > 0) {
      ptx::prefetch(parameters.a_map);
      ptx::prefetch(parameters.b_map);
    }
    if (parameters.stores_by_tma) ptx::prefetch(parameters.out_map);
  }
  if constexpr (Config::kIsSparse) {
    // Rows below the matrix get no metadata, and what stands in its place must be valid.
    auto* const words = reinterpret_cast<std::uint32_t*>(shared.metadata);
    for (std::uint32_t i = threadIdx.x; i < sizeof(shared.metadata) / sizeof(*words);
         i += kThreads) {
      words[i] = kEmptyMetadata * 0x01010101U;
    }
    ptx::fence_for_tma();
  }
  __syncthreads();
  if (blocks > 1) ptx::sync_cluster();
}

/// Each role waits for earlier kernels only when it must, so that the rest is done by then. The
/// consumers never do: they touch global memory only after the courier has.
template <typename Config>
__device__ void produce(const Parameters& parameters, SharedMemory<Config>& shared, int role) {
  if (role == kOperandLoader) {
    if constexpr (Config::kIsSparse) {
      load_sparse_operands(parameters, shared);
    } else {
      load_operands(parameters, shared);
    }
  } else if (role == kScaleLoader) {
    if constexpr (Config::kHasStepScales) load_step_scales(parameters, shared);
  } else if (role == kCourier) {
    Courier<Config>(parameters, shared).run();
  } else {
    hand_out_tiles(parameters, shared);
  }
}

template <typename Config>
__device__ void consume(const Parameters& parameters, SharedMemory<Config>& shared, int warp) {
  MainLoop<Config> main_loop(shared, warp, parameters.job.plan.cluster_size);
  Epilogue<Config> epilogue(parameters, shared, warp);
  for_each_tile(shared, [&](const Tile& tile) {
    typename Config::Totals totals;
    main_loop.run(tile.steps, totals);
    epilogue.run(totals);
  });
}

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1)
    kernel(const __grid_constant__ Parameters parameters) {
  static_assert(sizeof(SharedMemory<Config>) <= kMaxSharedBytes);
  extern __shared__ __align__(kSwizzleAlignment) std::uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<Config>*>(shared_bytes);
  const int warp = ptx::uniform(static_cast<int>(threadIdx.x) / kWarpThreads);

  set_up(parameters, shared);
  if (warp < kProducerWarps) {
    ptx::shrink_warpgroup_registers<kProducerRegisters>();
    produce(parameters, shared, warp);
  } else {
    ptx::grow_warpgroup_registers<kConsumerRegisters>();
    consume(parameters, shared, warp - kProducerWarps);
  }
  // No block may leave while its peer can still signal its barriers.
  __syncwarp();
  if (parameters.job.plan.cluster_size > 1) ptx::sync_cluster();
}

}  // namespace octavo::cuda::gemm
