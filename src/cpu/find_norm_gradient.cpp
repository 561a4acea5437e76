// With u = x * inverse_rms and h = gradient * (weight_offset + weight):
//
//   x's gradient          = inverse_rms * (h - u * mean(h u))
//   the weight's gradient = the sum over rows of gradient * u
#include <algorithm>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/runs.h"

namespace octavo::cpu {
namespace {

struct Terms {
  Run gradient;
  Run unit;      ///< u
  Run weighted;  ///< h
};

Terms load_terms(const NormGradientJob& job, const Region& run, const Kernels& kernels) {
  const RmsNorm& norm = job.norm;
  Terms terms{load_run(kernels, job.gradient, run), load_run(kernels, norm.x, run),
              load_run(kernels, norm.weight, {0, 0, run.column, 1, run.columns})};
  for (int i = 0; i < run.columns; ++i) {
    terms.unit[i] *= norm.inverse_rms[run.row];
    terms.weighted[i] = terms.gradient[i] * (norm.weight_offset + terms.weighted[i]);
  }
  return terms;
}

/// `share` may be null.
void differentiate_row(const NormGradientJob& job, std::int64_t row, float* share,
                       const Kernels& kernels) {
  const std::int64_t columns = job.gradient.shape.columns;
  double sum = 0;
  for_each_run(row, columns, [&](const Region& run) {
    const Terms terms = load_terms(job, run, kernels);
    for (int i = 0; i < run.columns; ++i) sum += terms.weighted[i] * terms.unit[i];
    if (share == nullptr) return;
    for (int i = 0; i < run.columns; ++i)
      share[run.column + i] += terms.gradient[i] * terms.unit[i];
  });
  if (job.x_gradient.data == nullptr) return;

  const auto mean = static_cast<float>(sum / static_cast<double>(columns));
  for_each_run(row, columns, [&](const Region& run) {
    const Terms terms = load_terms(job, run, kernels);
    Run result;
    for (int i = 0; i < run.columns; ++i) {
      result[i] = job.norm.inverse_rms[row] * (terms.weighted[i] - terms.unit[i] * mean);
    }
    store_row(kernels, result.data(), slice(job.x_gradient, run), 0);
  });
}

}  // namespace

void find_norm_gradient(const NormGradientJob& job, const Machine& machine) {
  const Shape shape = job.gradient.shape;
  const auto differentiate_share = [&](const Region& region, int /*worker*/) {
    float* share = nullptr;
    if (job.weight_shares.data != nullptr) {
      share = job.weight_shares.at<float>(0, region.row, 0);
      std::fill_n(share, shape.columns, 0.0F);
    }
    for (std::int64_t row = region.row; row < shape.rows; row += job.shares) {
      differentiate_row(job, row, share, machine.kernels);
    }
  };
  share_regions({{1, job.shares, 1}, 1, 1}, workers_for(shape.elements(), machine.threads),
                differentiate_share);
}

}  // namespace octavo::cpu
