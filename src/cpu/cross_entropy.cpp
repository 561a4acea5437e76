#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>

#include "cpu/jobs.h"
#include "cpu/runs.h"
#include "plan/loss_jobs.h"

namespace octavo::cpu {
namespace {

template <bool Caps>
void find_token_loss(const TokenLossJob& job, std::int64_t row, const Kernels& kernels) {
  const Logits& logits = job.logits;
  const std::int64_t vocabulary = logits.values.shape.columns;
  float largest = std::numeric_limits<float>::lowest();
  double sum = 0;
  double total = 0;
  for_each_run(row, vocabulary, [&](const Region& run) {
    Run buffer = load_run(kernels, logits.values, run);
    const std::span values = std::span(buffer).first(run.columns);
    const float before = largest;
    for (float& value : values) {
      value = logits.transform.apply<Caps>(value).value;
      largest = std::max(largest, value);
    }
    sum *= exponential(before - largest);
    for (const float value : values) {
      sum += exponential(value - largest);
      total += value;
    }
  });
  const TokenSoftmax softmax = job.softmax(row, largest, static_cast<float>(sum));
  float target = 0;
  load_row(kernels, slice(logits.values, {0, row, softmax.target, 1, 1}), 0, &target);
  const auto mean = static_cast<float>(total / static_cast<double>(vocabulary));
  job.write(row, softmax,
            softmax.loss(logits.transform.apply<Caps>(target).value, mean, logits.smoothing));
}

}  // namespace

void find_token_losses(const TokenLossJob& job, const Machine& machine) {
  const Shape shape = job.logits.values.shape;
  for_each_region({shape, 1, shape.columns}, machine.threads, [&](const Region& row) {
    if (job.ignores(row.row)) return job.write(row.row, TokenSoftmax::ignored(), 0);
    job.logits.transform.visit(
        [&]<bool Caps>() { find_token_loss<Caps>(job, row.row, machine.kernels); });
  });
}

void cast_logit_gradient(const LogitGradientJob& job, const Machine& machine) {
  const Logits& logits = job.logits;
  View gradient = logits.values;
  gradient.dtype = DType::bfloat16;
  for_each_region({gradient.shape, 1, kRunLength}, machine.threads, [&](const Region& run) {
    const TokenSoftmax softmax = logits.softmaxes[run.row];
    Run values = load_run(machine.kernels, logits.values, run);
    logits.transform.visit([&]<bool Caps>() {
      for (int i = 0; i < run.columns; ++i) {
        const bool is_target = run.column + i == softmax.target;
        values[i] = softmax.is_ignored() ? 0.0F
                                         : softmax.gradient(logits.transform.apply<Caps>(values[i]),
                                                            is_target, logits.smoothing);
      }
    });
    store_row(machine.kernels, values.data(), slice(gradient, run), 0);
  });
  cast_tiles({gradient, job.forms, job.tile_column_sums, {}}, machine);
}

void sum_losses(const LossSumJob& job) {
  double sum = 0;
  double count = 0;
  for (std::int64_t token = 0; token < job.targets.classes.count; ++token) {
    sum += job.losses[token];
    count += job.targets.classes[token] == job.targets.ignored ? 0 : 1;
  }
  job.write(sum, count);
}

}  // namespace octavo::cpu
