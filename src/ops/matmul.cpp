#include "octavo/matmul.h"

#include "ops/multiply.h"

namespace octavo {
namespace {

void check_shapes(const Checks& check, Shape a, Shape b) {
  if (a.columns != b.rows) {
    check.fail("a is ", a, " and b is ", b, ", but a's columns must match b's rows; a weight of ",
               "[N, K] goes in as weight.mT");
  }
  if (b.batches != 1 && b.batches != a.batches) {
    check.fail("a is ", a, " and b is ", b, ", but b must be one matrix or as many as a");
  }
}

void check_formats(const Checks& check, const QuantizedView& a, const QuantizedView& b) {
  if (a.granularity == Granularity::column || a.granularity == Granularity::column_tile) {
    check.fail("a has granularity ", a.granularity, ", whose scale changes at each step along K; ",
               "quantize a by 'tensor', 'row', (1, 128) or (128, 128)");
  }
  if (b.granularity != Granularity::tensor && b.granularity != Granularity::column &&
      b.granularity != Granularity::block) {
    check.fail("b has granularity ", b.granularity, "; quantize b by 'tensor', 'column' or ",
               "(128, 128), or quantize a weight of [N, K] by 'row' and pass its .mT");
  }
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
  check_shapes(check, a.data.shape, b.data.shape);
  check_formats(check, a, b);
  check.output("the output", out, {a.data.shape.batches, a.data.shape.rows, b.data.shape.columns});
  if (options.bias) check.vector("bias", *options.bias, out.shape.columns);
  multiply(call, Operand::of(a), Operand::of(b.transposed()), out, options);
}

}  // namespace octavo
