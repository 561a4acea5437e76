// Random things to do to a product's result, many of which the kernel can take on.
#pragma once

#include <optional>
#include <vector>

#include "graph/random/operands.h"

namespace octavo::graph {

struct Epilogue {
  Value result = 0;  ///< before any quantizing
  /// If it was quantized, the same as an operand for another product.
  std::optional<Operand> operand;
};

/// Those of `earlier` that have the right shape may become the residual.
Epilogue draw_epilogue(Draws& draws, Value product, const std::vector<Value>& earlier);

}  // namespace octavo::graph
