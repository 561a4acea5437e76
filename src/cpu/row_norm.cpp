#include "cpu/row_norm.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "cpu/jobs.h"

namespace octavo::cpu {
namespace {

template <typename Term>
float mean_of(const View& x, std::int64_t row, const Kernels& kernels, const Term& term) {
  double sum = 0;
  for_each_run(row, x.shape.columns, [&](const Region& run) {
    const Run values = load_run(kernels, x, run);
    for (int i = 0; i < run.columns; ++i) sum += term(static_cast<double>(values[i]));
  });
  return static_cast<float>(sum / static_cast<double>(x.shape.columns));
}

/// Finds a row's statistics, and writes them.
void measure_row(const RowNorm& norm, std::int64_t row, const Kernels& kernels) {
  float mean = 0;
  if (norm.mean != nullptr) {
    mean = mean_of(norm.x, row, kernels, [](double x) { return x; });
    norm.mean[row] = mean;
  }
  const auto square = [&](double x) { return (x - mean) * (x - mean); };
  norm.inverse_rms[row] = 1.0F / std::sqrt(mean_of(norm.x, row, kernels, square) + norm.epsilon);
}

}  // namespace

Run standardized(const RowNorm& norm, const Region& run, const Kernels& kernels) {
  const float mean = norm.mean != nullptr ? norm.mean[run.row] : 0.0F;
  const float inverse_rms = norm.inverse_rms[run.row];
  Run x = load_run(kernels, norm.x, run);
  for (int i = 0; i < run.columns; ++i) x[i] = (x[i] - mean) * inverse_rms;
  return x;
}

Run weight_at(const RowNorm& norm, const Region& run, const Kernels& kernels) {
  Run weight;
  if (norm.weight.data == nullptr) {
    std::fill_n(weight.begin(), run.columns, norm.weight_offset);
    return weight;
  }
  load_row(kernels, slice(norm.weight, {0, 0, run.column, 1, run.columns}), 0, weight.data());
  for (int i = 0; i < run.columns; ++i) weight[i] += norm.weight_offset;
  return weight;
}

Run normalized(const RowNorm& norm, const Region& run, const Kernels& kernels) {
  Run y = standardized(norm, run, kernels);
  const Run weight = weight_at(norm, run, kernels);
  for (int i = 0; i < run.columns; ++i) y[i] *= weight[i];
  if (norm.bias.data != nullptr) {
    const Run bias = load_run(kernels, norm.bias, {0, 0, run.column, 1, run.columns});
    for (int i = 0; i < run.columns; ++i) y[i] += bias[i];
  }
  return y;
}

void normalize(const NormJob& job, const Machine& machine) {
  const Kernels& kernels = machine.kernels;
  const Shape shape = job.norm.x.shape;
  for_each_region({shape, 1, shape.columns}, machine.threads, [&](const Region& row) {
    measure_row(job.norm, row.row, kernels);
    for_each_run(row.row, row.columns, [&](const Region& run) {
      Run y = normalized(job.norm, run, kernels);
      if (job.residual.data != nullptr) {
        const Run residual = load_run(kernels, job.residual, run);
        for (int i = 0; i < run.columns; ++i) y[i] = y[i] * job.multiplier + residual[i];
      }
      store_row(kernels, y.data(), slice(job.out, run), 0);
    });
  });
}

}  // namespace octavo::cpu
