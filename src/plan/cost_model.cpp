#include "plan/cost_model.h"

#include <algorithm>

namespace octavo {
namespace {

// An H100 SXM under sustained load.
constexpr double kBf16OperationsPerSecond = 680e12;
constexpr double kFp8OperationsPerSecond = 1230e12;
constexpr double kBytesPerSecond = 2.7e12;
constexpr double kSecondsPerLaunch = 3e-6;

/// Both passes of a layer. A cast costs bytes for each element of its tensor.
struct Work {
  double operations_per_second;
  double operand_bytes;
  double input_cast_bytes;
  double weight_cast_bytes;
  double gradient_cast_bytes;
  int launches;
  double host_seconds;
};

constexpr Work kBf16{kBf16OperationsPerSecond, 2, 0, 0, 0, 3, 130e-6};
// X is cast and later transposed, W is cast twice, and one read of G makes two forms.
constexpr Work kRowwise{kFp8OperationsPerSecond, 1, 3 + 2, 3 + 3, 4, 8, 200e-6};
// Each tensor is read once more, for its amax.
constexpr Work kTensorwise{kFp8OperationsPerSecond, 1, 5 + 2, 5 + 3, 6, 14, 240e-6};

double product_seconds(double m, double n, double k, const Work& work) {
  const double bytes = (m + n) * k * work.operand_bytes + m * n * 2;
  return std::max(2 * m * n * k / work.operations_per_second, bytes / kBytesPerSecond);
}

double step_seconds(LinearShape shape, const Work& work) {
  const auto m = static_cast<double>(shape.tokens);
  const auto k = static_cast<double>(shape.in_features);
  const auto n = static_cast<double>(shape.out_features);
  const double products = product_seconds(m, n, k, work) + product_seconds(m, k, n, work) +
                          product_seconds(n, k, m, work);
  const double cast_bytes = m * k * work.input_cast_bytes + n * k * work.weight_cast_bytes +
                            m * n * work.gradient_cast_bytes;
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
