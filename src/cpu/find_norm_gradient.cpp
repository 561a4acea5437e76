// With n = (x - mean) * inverse_rms and h = gradient * (weight_offset + weight):
//
//   x's gradient          = inverse_rms * (h - n * mean(h n) - mean(h)) + the skip gradient
//   the weight's gradient = the sum over rows of gradient * n
//   the bias's gradient   = the sum over rows of gradient
//
// Only LayerNorm has the term mean(h).
#include <algorithm>
#include <cstdint>
#include <span>

#include "cpu/jobs.h"
#include "cpu/row_norm.h"

namespace octavo::cpu {
namespace {

struct Terms {
  Run gradient;
  Run standardized;  ///< n
  Run weighted;      ///< h
};

Terms load_terms(const NormGradientJob& job, const Region& run, const Kernels& kernels) {
  Terms terms{load_run(kernels, job.gradient, run), standardized(job.norm, run, kernels),
              weight_at(job.norm, run, kernels)};
  for (int i = 0; i < run.columns; ++i) terms.weighted[i] *= terms.gradient[i];
  return terms;
}

/// One share of the parameters' gradients. One that isn't wanted is empty.
struct Share {
  std::span<float> weight;
  std::span<float> bias;
};

std::span<float> zeroed_row(const View& shares, std::int64_t row) {
  if (shares.data == nullptr) return {};
  const std::span sums(shares.at<float>(0, row, 0), shares.shape.columns);
  std::ranges::fill(sums, 0.0F);
  return sums;
}

/// Finds a row's gradient, and adds the row to `share`.
void differentiate_row(const NormGradientJob& job, std::int64_t row, const Share& share,
                       const Kernels& kernels) {
  const std::int64_t columns = job.gradient.shape.columns;
  double along_x = 0;
  double weighted = 0;
  for_each_run(row, columns, [&](const Region& run) {
    const Terms terms = load_terms(job, run, kernels);
    for (int i = 0; i < run.columns; ++i) {
      along_x += terms.weighted[i] * terms.standardized[i];
      weighted += terms.weighted[i];
    }
    for (int i = 0; i < run.columns && !share.weight.empty(); ++i) {
      share.weight[run.column + i] += terms.gradient[i] * terms.standardized[i];
    }
    for (int i = 0; i < run.columns && !share.bias.empty(); ++i) {
      share.bias[run.column + i] += terms.gradient[i];
    }
  });
  if (job.x_gradient.data == nullptr) return;

  const auto count = static_cast<double>(columns);
  const auto mean_along_x = static_cast<float>(along_x / count);
  const auto mean_weighted = static_cast<float>(job.norm.mean != nullptr ? weighted / count : 0);
  const float factor = job.norm.inverse_rms[row] * job.multiplier;
  for_each_run(row, columns, [&](const Region& run) {
    const Terms terms = load_terms(job, run, kernels);
    Run result;
    for (int i = 0; i < run.columns; ++i) {
      result[i] =
          factor * (terms.weighted[i] - mean_weighted - terms.standardized[i] * mean_along_x);
    }
    if (job.skip_gradient.data != nullptr) {
      const Run skip = load_run(kernels, job.skip_gradient, run);
      for (int i = 0; i < run.columns; ++i) result[i] += skip[i];
    }
    store_row(kernels, result.data(), slice(job.x_gradient, run), 0);
  });
}

}  // namespace

void find_norm_gradient(const NormGradientJob& job, const Machine& machine) {
  const Shape shape = job.gradient.shape;
  const auto differentiate_share = [&](const Region& region, int /*worker*/) {
    const Share share{zeroed_row(job.weight_shares, region.row),
                      zeroed_row(job.bias_shares, region.row)};
    for (std::int64_t row = region.row; row < shape.rows; row += job.shares) {
      differentiate_row(job, row, share, machine.kernels);
    }
    for (float& sum : share.weight) sum *= job.multiplier;
    for (float& sum : share.bias) sum *= job.multiplier;
  };
  share_regions({{1, job.shares, 1}, 1, 1}, workers_for(shape.elements(), machine.threads),
                differentiate_share);
}

}  // namespace octavo::cpu
