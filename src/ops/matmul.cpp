#include "ops/matmul.h"

#include "ops/multiply.h"
#include "ops/product_checks.h"
#include "plan/layout.h"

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

void check_fusions(const Checks& check, const Fusions& fusions, Shape out) {
  if (fusions.residual) {
    check.float_view("the residual", *fusions.residual, out);
    if (out.elements() > 0 && !has_aligned_rows(*fusions.residual)) {
      check.fail("the rows of the residual must be contiguous and aligned to 16 bytes; copy it");
    }
  }
  if (fusions.activation == Activation::relu2) {
    check.fail("the activation is relu2, but must be relu, gelu, gelu_tanh or silu");
  }
  if (fusions.amax) check.scale("the amax", *fusions.amax, out, Granularity::tensor);
}

}  // namespace

void matmul(const QuantizedView& a, const QuantizedView& b, const View& out,
            const MatmulOptions& options, const Context& context) {
  matmul(a, b, out, options, {}, context);
}

void matmul(const QuantizedView& a, const QuantizedView& b, const View& out,
            const MatmulOptions& options, const Fusions& fusions, const Context& context) {
  Call call("matmul", context);
  const Checks& check = call.check();
  check.quantized_view("a", a);
  check.quantized_view("b", b);
  check_product(check, a.data.shape, b.data.shape, out, options);
  check_formats(check, a, b);
  check_fusions(check, fusions, out.shape);
  multiply(call, Operand::of(a), Operand::of(b.transposed()), out, options, Store::overwrite, {},
           fusions);
}

void copy_codes(const View& from, const View& to, const Context& context) {
  Call call("align_rows", context);
  call.check().code_view("codes", from);
  call.check().code_output("the output", to, from.shape);
  copy_codes(call, from, to);
}

}  // namespace octavo
