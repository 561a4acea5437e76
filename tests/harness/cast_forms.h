// Cast jobs' forms, made from test tensors, and the checks that all such jobs share.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "harness/compare.h"
#include "harness/reference.h"
#include "harness/tensor.h"
#include "plan/cast_jobs.h"

namespace octavo {

inline std::ostream& operator<<(std::ostream& stream, const RowCastPlan& plan) {
  return stream << plan.threads_per_row << " threads a row with " << plan.chunks_per_thread
                << " chunks each, " << plan.rows_per_block << " rows a block, "
                << plan.blocks_per_row << " blocks a row";
}

}  // namespace octavo

namespace octavo::test {

inline CastForm local_form(const QuantizedTensor& out, const ScaleRule& rule,
                           const ScaleMap& fold = {}) {
  return {.codes = out.codes.view(),
          .scales = ScaleMap::of(out.view()),
          .granularity = out.granularity,
          .rule = rule,
          .amax = {},
          .fold = fold};
}

inline TileCastJob tile_cast(const Tensor& x, const CastForms& forms) {
  return {.x = x.view(), .forms = forms, .reset = {}};
}

inline Array folded(const Array& x, const Array& fold, Granularity granularity) {
  return Array::generate(DType::float32, x.shape, [&](Index index) {
    return x.value(index) * fold.value(reference::group_of(index, granularity));
  });
}

/// Float32 sums of up to 128 terms, in any order. Those of tiles below `x` must stay unwritten.
inline Verdict has_tile_sums(const Tensor& sums, const Array& x) {
  const Reals values = reference::values(x);
  const Reals sizes = reference::sums(reference::magnitudes(values), Granularity::column_tile);
  Reals wanted = reference::sums(values, Granularity::column_tile);
  wanted.shape.rows = sums.view().shape.rows;
  wanted.elements.resize(wanted.shape.elements(), kUnwritten);
  return has_values("the column sums", sums, wanted,
                    reference::times(sizes, kTileLength * 0x1p-24));
}

/// Runs `cast(reset)` on the middle of five words of poison.
template <typename Cast>
Verdict resets_counters(DeviceKind device, const Cast& cast) {
  const Tensor words(device, DType::float32, {1, 1, 5});
  Array wanted = words.read();
  for (const int word : {1, 2, 3}) wanted.elements[word] = 0;
  cast(CounterReset{static_cast<std::uint32_t*>(words.view().data) + 1, 3});
  return has_bits("the counters", words, wanted);
}

}  // namespace octavo::test
