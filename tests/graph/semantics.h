// What each operation computes, whatever the layouts. The interpreter's two evaluations share this.
#pragma once

#include <span>

#include "graph/operations.h"
#include "graph/tensor.h"

namespace octavo::graph {

/// Rounds as `Cast` does: to nearest even by way of float32, without saturating. Dtypes wider than
/// FP8 aren't rounded.
double round_to(DType dtype, double value);

struct Computed {
  Tensor tensor;
  double amax = 0;  ///< only of a `ScaledProduct`
};

/// Computes any operation but `Outside` and `ProductAmax`, whose results don't follow from the
/// values of their operands. `dtype` and `shape` are the result's.
Computed compute(const Operation& operation, std::span<const Tensor> operands, DType dtype,
                 const Numbers& shape, std::span<const std::int64_t> symbols);

}  // namespace octavo::graph
