#include "harness/reference.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace octavo::test::reference {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

float largest_of(DType dtype) {
  switch (dtype) {
    case DType::e4m3: return 448;
    case DType::e5m2: return 57344;
    case DType::float16: return 65504;
    case DType::bfloat16: return 0x1.FEp127F;
    default: return std::numeric_limits<float>::max();
  }
}

float multiplier_for(float amax, DType dtype, const ScaleRule& rule) {
  if (!std::isfinite(amax)) return kNan;
  if (amax == 0) amax = rule.amax_of_zeros;
  const float exact =
      largest_of(dtype) / std::max(std::min(amax, rule.amax_limit), rule.amax_floor);
  return rule.power_of_two ? std::ldexp(1.0F, std::ilogb(exact)) : exact;
}

Array cast(const Array& x, DType dtype, Granularity granularity, const Array& multipliers) {
  return Array::generate(dtype, x.shape, [&](Index index) {
    return times_multiplier(x.value(index), multipliers.value(group_of(index, granularity)));
  });
}

Array inverses(const Array& x) {
  return Array::generate(DType::float32, x.shape, [&](Index index) { return 1 / x.value(index); });
}

/// Four sums at a time, because this loop is most of the tests' running time.
double dot(const double* a, const double* b, std::int64_t length) {
  double sums[4] = {};
  std::int64_t k = 0;
  for (; k + 4 <= length; k += 4) {
    sums[0] += a[k] * b[k];
    sums[1] += a[k + 1] * b[k + 1];
    sums[2] += a[k + 2] * b[k + 2];
    sums[3] += a[k + 3] * b[k + 3];
  }
  for (; k < length; ++k) sums[0] += a[k] * b[k];
  return sums[0] + sums[1] + sums[2] + sums[3];
}

}  // namespace

Index group_of(Index element, Granularity granularity) {
  const auto [batch, row, column] = element;
  switch (granularity) {
    case Granularity::row: return {batch, row, 0};
    case Granularity::column: return {batch, 0, column};
    case Granularity::row_tile: return {batch, row, column / 128};
    case Granularity::column_tile: return {batch, row / 128, column};
    case Granularity::block: return {batch, row / 128, column / 128};
    default: return {0, 0, 0};
  }
}

Array amax(const Array& x, Granularity granularity) {
  Array amaxes(DType::float32, scale_shape(x.shape, granularity));
  for_each_index(x.shape, [&](Index index) {
    const Index group = group_of(index, granularity);
    const float magnitude = std::abs(x.value(index));
    if (std::isnan(magnitude) || magnitude > amaxes.value(group)) amaxes.set(group, magnitude);
  });
  return amaxes;
}

float times_multiplier(float value, float multiplier) {
  return std::isfinite(value) ? value * multiplier : kNan;
}

QuantizedArray quantize(const Array& x, DType dtype, Granularity granularity,
                        const ScaleRule& rule) {
  const Array amaxes = amax(x, granularity);
  const Array multipliers = Array::generate(DType::float32, amaxes.shape, [&](Index group) {
    return multiplier_for(amaxes.value(group), dtype, rule);
  });
  return {cast(x, dtype, granularity, multipliers), inverses(multipliers), granularity};
}

QuantizedArray quantize_with(const Array& x, DType dtype, Granularity granularity,
                             const Array& scales) {
  return {cast(x, dtype, granularity, inverses(scales)), scales, granularity};
}

Array dequantize(const QuantizedArray& x, DType dtype) {
  return Array::generate(dtype, x.codes.shape, [&](Index index) {
    const float code = x.codes.value(index);
    const float scale = x.scales.value(group_of(index, x.granularity));
    if (!std::isfinite(code) || !std::isfinite(scale)) return code * scale;
    return std::clamp(code * scale, -largest_of(dtype), largest_of(dtype));
  });
}

Array gathered(const Array& x, const std::vector<std::int64_t>& source_rows) {
  Array rows(x.dtype, {1, std::ssize(source_rows), x.shape.columns});
  for_each_index(rows.shape,
                 [&](Index index) { rows[index] = x[{0, source_rows[index.row], index.column}]; });
  return rows;
}

Reals values(const Array& x) {
  Reals reals(x.shape);
  for_each_index(x.shape, [&](Index index) { reals[index] = x.value(index); });
  return reals;
}

Reals scaled(Reals x, const Array& scales, Granularity granularity) {
  for_each_index(x.shape,
                 [&](Index index) { x[index] *= scales.value(group_of(index, granularity)); });
  return x;
}

Reals magnitudes(Reals x) {
  for (double& element : x.elements) element = std::abs(element);
  return x;
}

Reals product(const Reals& a, const Reals& b) {
  Reals out({a.shape.batches, a.shape.rows, b.shape.rows});
  if (a.shape.columns == 0) return out;
  for_each_index(out.shape, [&](Index index) {
    const std::int64_t b_batch = b.shape.batches == 1 ? 0 : index.batch;
    out[index] =
        dot(&a[{index.batch, index.row, 0}], &b[{b_batch, index.column, 0}], a.shape.columns);
  });
  return out;
}

Reals biased(Reals x, const Reals& bias) {
  for_each_index(x.shape, [&](Index index) {
    x[index] += bias[{index.batch % bias.shape.batches, 0, index.column}];
  });
  return x;
}

Reals added(const Array& before, Reals x) {
  for_each_index(x.shape, [&](Index index) {
    const float rounded = decode(before.dtype, encode(before.dtype, static_cast<float>(x[index])));
    x[index] = double{rounded} + before.value(index);
  });
  return x;
}

Reals sums(const Reals& x, Granularity granularity) {
  Reals totals(scale_shape(x.shape, granularity));
  for_each_index(x.shape, [&](Index index) { totals[group_of(index, granularity)] += x[index]; });
  return totals;
}

Reals times(Reals x, double factor) {
  for (double& element : x.elements) element *= factor;
  return x;
}

}  // namespace octavo::test::reference
