#include "ops/convert.h"

#include "plan/layout.h"

namespace octavo {

void convert(Call& call, const ConvertJob& job) {
  if (job.from.shape.elements() > 0) call.run(&Backend::convert, job);
}

View half_precision_copy(Call& call, const View& x, DType dtype, float gain,
                         const Dropout& dropout) {
  const View copy = call.take_codes(dtype, x.shape);
  convert(call, {x, copy, gain, dropout});
  return copy;
}

View transposed_copy(Call& call, const View& x, DType dtype, float gain, const Dropout& dropout) {
  const View copy = call.take_codes(dtype, x.transposed().shape);
  convert(call, {x, copy.transposed(), gain, dropout});
  return copy;
}

View in_half_precision(Call& call, const View& x, DType dtype) {
  return x.dtype == dtype && has_aligned_rows(x) ? x : half_precision_copy(call, x, dtype);
}

}  // namespace octavo
