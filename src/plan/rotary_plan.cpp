#include "plan/rotary_plan.h"

#include <bit>
#include <cstddef>

namespace octavo {
namespace {

constexpr int kUsualBlockThreads = 256;

std::int64_t at_least_one(std::int64_t count) { return std::max<std::int64_t>(count, 1); }

Divisor divisor_of(std::int64_t count) {
  return Divisor(static_cast<std::uint32_t>(at_least_one(count)));
}

std::int64_t teams_per_run(const RotaryShape& shape, std::size_t tensor) {
  const std::int64_t heads = shape.heads.at(tensor);
  return shape.over_all_heads ? std::min<std::int64_t>(heads, 1) : heads;
}

/// A plan that lacks only its runs.
RotaryPlan plan_teams(const RotaryShape& shape) {
  RotaryPlan plan;
  plan.layout = shape.layout;
  plan.lanes_per_head = divisor_of(shape.layout.lanes());
  plan.tokens = static_cast<int>(shape.tokens);
  int lanes = 1;
  for (std::size_t i = 0; i < kRotaryTensors; ++i) {
    const int heads_per_team = shape.over_all_heads ? static_cast<int>(shape.heads.at(i)) : 1;
    plan.tensors.at(i) = {heads_per_team, divisor_of(teams_per_run(shape, i))};
    lanes = std::max(lanes, heads_per_team * shape.layout.lanes());
  }
  plan.team_threads = lanes < kWarpThreads
                          ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(lanes)))
                          : round_up(lanes, kWarpThreads);
  plan.teams_per_block = std::max(kUsualBlockThreads / plan.team_threads, 1);
  return plan;
}

}  // namespace

bool can_rotate(std::int64_t head_size, std::int64_t rotary_size, std::int64_t heads_per_team) {
  if (head_size < 1 || head_size > kMaxHeadSize) return false;
  if (rotary_size < 0 || rotary_size > head_size || rotary_size % 2 != 0) return false;
  const HeadLayout layout{static_cast<int>(head_size), static_cast<int>(rotary_size)};
  return heads_per_team <= kMaxTeamThreads / layout.lanes();
}

RotaryPlan plan_rotary(const RotaryShape& shape, int multiprocessors) {
  RotaryPlan plan = plan_teams(shape);
  const int resident_blocks = kMaxTeamThreads / (plan.team_threads * plan.teams_per_block);
  // The first tensor's last block may hold just one team.
  const std::int64_t room = (multiprocessors * resident_blocks - 1) * plan.teams_per_block + 1;
  const std::int64_t teams = shape.batches * (teams_per_run(shape, 0) + teams_per_run(shape, 1));
  plan.run_length = static_cast<int>(
      at_least_one(ceil_div(shape.tokens, at_least_one(room / at_least_one(teams)))));

  const std::int64_t runs_per_batch = ceil_div(shape.tokens, plan.run_length);
  plan.runs_per_batch = divisor_of(runs_per_batch);
  plan.runs = static_cast<int>(shape.batches * runs_per_batch);
  for (std::size_t i = 0; i < kRotaryTensors; ++i) {
    plan.tensors.at(i).blocks =
        static_cast<int>(ceil_div(plan.runs * teams_per_run(shape, i), plan.teams_per_block));
  }
  return plan;
}

}  // namespace octavo
