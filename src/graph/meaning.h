// What each operation computes, whatever the layouts. The interpreter's two ways share this.
#pragma once

#include <span>

#include "graph/operations.h"
#include "graph/tensor.h"

namespace octavo::graph {

/// As `Cast` does it: to nearest even by way of float32, without saturating. Wider dtypes keep all.
double round_to(DType dtype, double value);

struct Computed {
  Tensor tensor;
  double amax = 0;  ///< only of a `ScaledProduct`
};

/// For any operation but `Outside` and `ProductAmax`, whose results don't follow from the values of
/// their operands. `dtype` and `shape` are the result's.
Computed compute(const Operation& operation, std::span<const Tensor> operands, DType dtype,
                 const Numbers& shape, std::span<const std::int64_t> symbols);

}  // namespace octavo::graph
