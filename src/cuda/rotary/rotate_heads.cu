// The norms and the rotary embedding of q and k, from one read of each.
#include "cuda/jobs.h"
#include "cuda/rotary/team_norm.cuh"
#include "cuda/runtime/launch.cuh"

namespace octavo::cuda {
namespace {

template <RotaryAccess Access, bool IsTransposed>
__global__ void __launch_bounds__(kMaxTeamThreads, 1)
    rotate_heads_kernel(const __grid_constant__ RotaryJob job) {
  __shared__ TeamSums team_sums;
  const RotaryJob::Tensor& tensor = job.tensors[job.plan.tensor_of(blockIdx.x)];
  HeadLane<Access> lane(job.plan, job.tables);
  RowCursor x = lane.cursor(tensor.x);
  RowCursor y = lane.cursor(tensor.y);

  wait_for_earlier_kernels();
  lane.prefetch(0, x);
  TeamNorm norm(tensor.norm, job.plan, lane, team_sums);
  // All threads take every turn, because a wide team's sums have a barrier for the whole block.
#pragma unroll 1
  for (int turn = 0; turn < job.plan.run_length; ++turn, lane.next_token(x, y)) {
    lane.prefetch(1, x);
    const auto angles = lane.load_angles();
    Fragment values = to_floats(lane.load(x));
    if (!IsTransposed && tensor.has_norm) {
      norm.normalize(values);
      norm.apply_weight(values);
      norm.apply_bias(values);
    }
    lane.rotate(values, angles, IsTransposed);
    lane.store(values, y);
  }
}

}  // namespace

void rotate_heads(const RotaryJob& job, cudaStream_t stream) {
  visit_access(access_of(job), [&]<RotaryAccess Access> {
    launch(
        job.is_transposed ? rotate_heads_kernel<Access, true> : rotate_heads_kernel<Access, false>,
        grid_of(job.plan), stream, job);
  });
}

}  // namespace octavo::cuda
