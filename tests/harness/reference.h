// The arithmetic of each operation, one element at a time. It shares only the rounding with the
// library, and tests/numerics checks that on its own.
#pragma once

#include <cstdint>
#include <vector>

#include "harness/array.h"
#include "numerics/scale_rule.h"

namespace octavo::test::reference {

/// The index of an element's scale.
Index group_of(Index element, Granularity granularity);

/// Float32. NaN for a group that holds one.
Array amax(const Array& x, Granularity granularity);

/// What a cast rounds to its code.
float times_multiplier(float value, float multiplier);

/// Only the fields of `rule` are used.
QuantizedArray quantize(const Array& x, DType dtype, Granularity granularity,
                        const ScaleRule& rule);
QuantizedArray quantize_with(const Array& x, DType dtype, Granularity granularity,
                             const Array& scales);
Array dequantize(const QuantizedArray& x, DType dtype);

Array gathered(const Array& x, const std::vector<std::int64_t>& source_rows);

Reals values(const Array& x);
Reals scaled(Reals x, const Array& scales, Granularity granularity);
Reals magnitudes(Reals x);

inline Reals values(const QuantizedArray& x) {
  return scaled(values(x.codes), x.scales, x.granularity);
}

/// a bᵀ, where b is one matrix or as many as a.
Reals product(const Reals& a, const Reals& b);
/// Adds `bias` to every row. It has one row, for all matrices or for each.
Reals biased(Reals x, const Reals& bias);
/// `x` is rounded to the dtype of `before` first.
Reals added(const Array& before, Reals x);
/// The sum of each group.
Reals sums(const Reals& x, Granularity granularity);
Reals times(Reals x, double factor);

}  // namespace octavo::test::reference
