// Casts to and from FP8. The CPU and the GPU give the same bits.
#pragma once

#include <limits>

#include "octavo/context.h"
#include "octavo/quantized.h"

namespace octavo {

struct QuantizeOptions {
  /// Round each multiplier down to a power of two.
  bool power_of_two = false;
  /// Caps a group's finite amax. Larger values saturate.
  float amax_limit = std::numeric_limits<float>::infinity();
  /// Read `out.scale` instead of writing it.
  bool scale_is_given = false;
};

/// `x` may have any strides. `out.data` has its shape, and is row-major or column-major.
void quantize(const View& x, const QuantizedView& out, const QuantizeOptions& options,
              const Context& context);

/// `x` may have any strides; `out` is row-major. Finite values saturate at `out`'s largest.
void dequantize(const QuantizedView& x, const View& out, const Context& context);

}  // namespace octavo
