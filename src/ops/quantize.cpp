#include "octavo/quantize.h"

#include "ops/cast.h"
#include "plan/layout.h"

namespace octavo {

void quantize(const View& x, const QuantizedView& out, const QuantizeOptions& options,
              const Context& context) {
  Call call("quantize", context);
  const Checks& check = call.check();
  check.float_view("x", x);
  check.shape("the output", out.data, x.shape);
  check.quantized_output("the output", out, options.scale_is_given);
  if (x.shape.elements() > 0 && !is_row_major(out.data) && !is_row_major(out.data.transposed())) {
    check.fail("the output has the strides ", out.data.strides.row, " and ",
               out.data.strides.column, ", but one of them must be 1");
  }
  if (!(options.amax_limit > 0)) {
    check.fail("amax_limit is ", options.amax_limit, ", but must be positive");
  }
  if (options.scale_is_given && (options.power_of_two || is_finite(options.amax_limit))) {
    check.fail("a given scale is used as it is, so it can't go with power_of_two or amax_limit");
  }

  ScaleRule rule = ScaleRule::standard(out.data.dtype);
  rule.amax_limit = options.amax_limit;
  rule.power_of_two = options.power_of_two;
  cast(call, x, {out, rule, options.scale_is_given});
}

void dequantize(const QuantizedView& x, const View& out, const Context& context) {
  const Call call("dequantize", context);
  call.check().quantized_view("the input", x);
  call.check().output("the output", out, x.data.shape);
  if (out.shape.elements() > 0)
    call.run(&Backend::dequantize, DequantizeJob{x.data, ScaleMap::of(x), out});
}

}  // namespace octavo
