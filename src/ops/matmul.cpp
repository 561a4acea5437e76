#include "octavo/matmul.h"

#include "ops/multiply.h"
#include "ops/product_checks.h"

namespace octavo {
namespace {

void check_formats(const Checks& check, const QuantizedView& a, const QuantizedView& b) {
  if (a.granularity == Granularity::column || a.granularity == Granularity::column_tile) {
    check.fail("a has granularity ", a.granularity, ", whose scale changes at each step along K; ",
               "quantize a by 'tensor', 'row', (1, 128) or (128, 128)");
  }
  check_second_granularity(check, b.granularity);
  if (a.data.dtype == DType::e5m2 && b.data.dtype == DType::e5m2) {
    check.fail("a and b are both float8_e5m2; quantize one of them to float8_e4m3fn");
  }
}

}  // namespace

void matmul(const QuantizedView& a, const QuantizedView& b, const View& out,
            const MatmulOptions& options, const Context& context) {
  Call call("matmul", context);
  const Checks& check = call.check();
  check.quantized_view("a", a);
  check.quantized_view("b", b);
  check_product(check, a.data.shape, b.data.shape, out, options);
  check_formats(check, a, b);
  multiply(call, Operand::of(a), Operand::of(b.transposed()), out, options);
}

}  // namespace octavo
