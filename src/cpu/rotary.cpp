// Both passes of plan/rotary_jobs.h. A thread takes a block of the plan, a head at a time. With n
// the normalized x, g the gradient rotated back, and h = g * (weight_offset + weight):
//
//   x's gradient = inverse_rms * (h - n * mean(h n) - mean(h)), the last only if centered
//   the weight's gradient = the sum of g * n            the bias's gradient = the sum of g
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/strided.h"
#include "numerics/rotation.h"
#include "plan/rotary_jobs.h"

namespace octavo::cpu {
namespace {

using Features = std::array<float, kMaxHeadSize>;

struct Statistics {
  float mean = 0;
  float inverse_rms = 1;
};

/// A team's heads of one token.
class TokenHeads {
 public:
  TokenHeads(const RotaryPlan& plan, int block, const Team& team, int turn, const Kernels& kernels)
      : kernels_(kernels),
        layout_(plan.layout),
        team_(team),
        token_(team.first_token + turn),
        heads_(plan.tensors.at(plan.tensor_of(block)).heads_per_team),
        block_in_tensor_(plan.block_in_tensor(block)) {}

  int begin() const { return team_.first_head; }
  int end() const { return team_.first_head + heads_; }
  int size() const { return layout_.size; }
  float mean_of(double sum) const { return static_cast<float>(sum / (heads_ * size())); }

  Features load(const HeadsView& view, int head) const {
    return load(view.head(head), team_.batch, token_);
  }

  void store(const Features& values, const HeadsView& view, int head) const {
    store_row(kernels_, values.data(), slice(view.head(head), {team_.batch, token_, 0, 1, size()}),
              0);
  }

  Statistics statistics(const HeadsView& x, const HeadNorm& norm) const {
    const float mean = norm.is_centered ? mean_over(x, [](double value) { return value; }) : 0;
    const float variance =
        mean_over(x, [&](double value) { return (value - mean) * (value - mean); });
    return {mean, 1 / std::sqrt(variance + norm.epsilon)};
  }

  Features normalized(const HeadsView& x, int head, Statistics statistics) const {
    Features values = load(x, head);
    for (int i = 0; i < size(); ++i) {
      values[i] = (values[i] - statistics.mean) * statistics.inverse_rms;
    }
    return values;
  }

  void apply_weight(Features& values, const HeadNorm& norm, int head) const {
    if (norm.weight.data == nullptr) return;
    const Features weight = load(norm.weight, 0, head);
    for (int i = 0; i < size(); ++i) values[i] *= norm.weight_offset + weight[i];
  }

  void apply_bias(Features& values, const HeadNorm& norm, int head) const {
    if (norm.bias.data == nullptr) return;
    const Features bias = load(norm.bias, 0, head);
    for (int i = 0; i < size(); ++i) values[i] += bias[i];
  }

  void rotate(Features& values, const RotaryTables& tables, bool is_transposed) const {
    const int half = layout_.rotary_size / 2;
    if (half == 0) return;
    const Features cos = load(tables.cos, team_.batch, token_);
    const Features sin = load(tables.sin, team_.batch, token_);
    for (int pair = 0; pair < half; ++pair) {
      const int first = layout_.pairs ? 2 * pair : pair;
      const int second = first + (layout_.pairs ? 1 : half);
      const auto angle = [&](int feature) {
        const int entry = layout_.half_tables ? pair : feature;
        return Angle{cos[entry], sin[entry]};
      };
      rotate_pair(values[first], values[second], angle(first), angle(second), is_transposed);
    }
  }

  /// Adds `term(i)` to each feature of the head's partial sums, if there are any.
  template <typename Term>
  void accumulate(const View& shares, int head, const Term& term) const {
    if (shares.data == nullptr) return;
    float* const sums = shares.shape.rows == 1 ? shares.at<float>(block_in_tensor_, 0, 0)
                                               : shares.at<float>(team_.run, head, 0);
    for (int i = 0; i < size(); ++i) sums[i] += term(i);
  }

 private:
  Features load(const View& view, int batch, int row) const {
    Features values;
    load_row(kernels_, slice(view, {batch, row, 0, 1, view.shape.columns}), 0, values.data());
    return values;
  }

  template <typename Term>
  float mean_over(const HeadsView& x, const Term& term) const {
    double sum = 0;
    for (int head = begin(); head < end(); ++head) {
      const Features values = load(x, head);
      for (int i = 0; i < size(); ++i) sum += term(values[i]);
    }
    return mean_of(sum);
  }

  const Kernels& kernels_;
  HeadLayout layout_;
  Team team_;
  int token_;
  int heads_;
  int block_in_tensor_;
};

/// Calls `body(tensor, heads)` for each token of each team, in one order within a block.
template <typename Job, typename Body>
void for_each_token(const Job& job, const Machine& machine, const Body& body) {
  const RotaryPlan& plan = job.plan;
  const auto run_block = [&](const Region& region, int /*worker*/) {
    const auto block = static_cast<int>(region.row);
    for (int index = 0; index < plan.teams_per_block; ++index) {
      const Team team = plan.team(block, index);
      for (int turn = 0; turn < team.tokens; ++turn) {
        body(job.tensors.at(plan.tensor_of(block)),
             TokenHeads(plan, block, team, turn, machine.kernels));
      }
    }
  };
  std::int64_t elements = 0;
  for (const auto& tensor : job.tensors)
    elements += tensor.x.first.shape.elements() * tensor.x.heads;
  share_regions({{1, plan.blocks(), 1}, 1, 1}, workers_for(elements, machine.threads), run_block);
}

void differentiate(const RotaryGradientJob::Tensor& tensor, const RotaryTables& tables,
                   const TokenHeads& heads) {
  const Statistics statistics = heads.statistics(tensor.x, tensor.norm);
  double sum = 0;
  double along_x = 0;
  for (int head = heads.begin(); head < heads.end(); ++head) {
    const Features unit = heads.normalized(tensor.x, head, statistics);
    Features gradient = heads.load(tensor.gradient, head);
    heads.rotate(gradient, tables, true);
    heads.accumulate(tensor.weight_shares, head, [&](int i) { return gradient[i] * unit[i]; });
    heads.accumulate(tensor.bias_shares, head, [&](int i) { return gradient[i]; });
    heads.apply_weight(gradient, tensor.norm, head);
    for (int i = 0; i < heads.size(); ++i) {
      sum += gradient[i];
      along_x += gradient[i] * unit[i];
    }
  }
  if (tensor.x_gradient.first.data == nullptr) return;

  const float mean = tensor.norm.is_centered ? heads.mean_of(sum) : 0;
  const float mean_along_x = heads.mean_of(along_x);
  for (int head = heads.begin(); head < heads.end(); ++head) {
    const Features unit = heads.normalized(tensor.x, head, statistics);
    Features gradient = heads.load(tensor.gradient, head);
    heads.rotate(gradient, tables, true);
    heads.apply_weight(gradient, tensor.norm, head);
    for (int i = 0; i < heads.size(); ++i) {
      gradient[i] = statistics.inverse_rms * (gradient[i] - mean - unit[i] * mean_along_x);
    }
    heads.store(gradient, tensor.x_gradient, head);
  }
}

}  // namespace

void rotate_heads(const RotaryJob& job, const Machine& machine) {
  for_each_token(job, machine, [&](const RotaryJob::Tensor& tensor, const TokenHeads& heads) {
    const Statistics statistics =
        tensor.has_norm ? heads.statistics(tensor.x, tensor.norm) : Statistics{};
    for (int head = heads.begin(); head < heads.end(); ++head) {
      Features values = heads.normalized(tensor.x, head, statistics);
      heads.apply_weight(values, tensor.norm, head);
      heads.apply_bias(values, tensor.norm, head);
      heads.rotate(values, job.tables, job.is_transposed);
      heads.store(values, tensor.y, head);
    }
  });
}

void find_rotary_gradient(const RotaryGradientJob& job, const Machine& machine) {
  for (const RotaryGradientJob::Tensor& tensor : job.tensors) {
    for (const View& shares : {tensor.weight_shares, tensor.bias_shares}) {
      std::fill_n(static_cast<float*>(shares.data), shares.shape.elements(), 0.0F);
    }
  }
  for_each_token(job, machine, [&](const auto& tensor, const TokenHeads& heads) {
    differentiate(tensor, job.tables, heads);
  });
}

}  // namespace octavo::cpu
