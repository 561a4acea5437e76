#include "plan/cost_model.h"

#include <algorithm>

#include "plan/gemm_plan.h"

namespace octavo {
namespace {

// Fitted to layers on an H200 under sustained load, when power holds the clock down. Memory is
// taken to be no faster than an H100's, whose processor is the same.
constexpr int kMultiprocessors = 132;
constexpr double kClocksPerSecond = 1.3e9;
constexpr double kBf16OperationsPerSecond = 700e12;
constexpr double kBytesPerSecond = 2.7e12;
constexpr double kSecondsPerLaunch = 2e-6;

double bf16_product_seconds(std::int64_t m, std::int64_t n, std::int64_t k) {
  const double outputs = static_cast<double>(m) * static_cast<double>(n);
  const double inputs = static_cast<double>(m + n) * static_cast<double>(k);
  return std::max(2 * outputs * static_cast<double>(k) / kBf16OperationsPerSecond,
                  2 * (inputs + outputs) / kBytesPerSecond);
}

double fp8_product_seconds(std::int64_t m, std::int64_t n, std::int64_t k) {
  if (m == 0 || n == 0) return 0;
  const Shape out{1, m, n};
  const double clocks = predict_gemm_clocks(out, k, plan_gemm(out, k, kMultiprocessors));
  const double outputs = static_cast<double>(m) * static_cast<double>(n);
  const double inputs = static_cast<double>(m + n) * static_cast<double>(k);
  return std::max(clocks / kClocksPerSecond, (inputs + 2 * outputs) / kBytesPerSecond);
}

/// Both passes of a layer. A cast costs bytes for each element of its tensor.
struct Work {
  double (*product_seconds)(std::int64_t m, std::int64_t n, std::int64_t k);
  double input_cast_bytes;
  double weight_cast_bytes;
  double gradient_cast_bytes;
  int launches;
  double host_seconds;
};

constexpr Work kBf16{bf16_product_seconds, 0, 0, 0, 3, 200e-6};
// X is cast and later transposed, W is cast twice, and one read of G makes two forms.
constexpr Work kRowwise{fp8_product_seconds, 3 + 2, 3 + 3, 4, 8, 300e-6};
// Each tensor is read once more, for its amax.
constexpr Work kTensorwise{fp8_product_seconds, 5 + 2, 5 + 3, 6, 14, 340e-6};

double step_seconds(LinearShape shape, const Work& work) {
  const auto [m, k, n] = shape;
  const auto elements = [](std::int64_t rows, std::int64_t columns) {
    return static_cast<double>(rows) * static_cast<double>(columns);
  };
  const double products =
      work.product_seconds(m, n, k) + work.product_seconds(m, k, n) + work.product_seconds(n, k, m);
  const double cast_bytes = elements(m, k) * work.input_cast_bytes +
                            elements(n, k) * work.weight_cast_bytes +
                            elements(m, n) * work.gradient_cast_bytes;
  const double device = products + cast_bytes / kBytesPerSecond + work.launches * kSecondsPerLaunch;
  // The host runs ahead of the GPU, so the slower of the two sets the pace.
  return std::max(device, work.host_seconds);
}

}  // namespace

double predict_linear_speedup(LinearShape shape, Recipe recipe) {
  return step_seconds(shape, kBf16) /
         step_seconds(shape, recipe == Recipe::rowwise ? kRowwise : kTensorwise);
}

}  // namespace octavo
