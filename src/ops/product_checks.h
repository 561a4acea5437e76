// The argument checks that dense and sparse GEMMs share.
#pragma once

#include "octavo/matmul.h"
#include "ops/checks.h"

namespace octavo {

/// Checks the output and the options, for a of [M, K] and b of [K, N].
inline void check_product(const Checks& check, Shape a, Shape b, const View& out,
                          const MatmulOptions& options) {
  if (a.columns != b.rows) {
    check.fail("a is ", a, " and b is ", b, ", but a's columns must match b's rows; a weight of ",
               "[N, K] goes in as weight.mT");
  }
  if (b.batches != 1 && b.batches != a.batches) {
    check.fail("a is ", a, " and b is ", b, ", but b must be one matrix or as many as a");
  }
  const Shape result{a.batches, a.rows, b.columns};
  if (options.out_scale) {
    check.code_output("an output with an out_scale", out, result);
    check.scale("the output", *options.out_scale, result, Granularity::tensor);
  } else {
    check.output("the output", out, result);
  }
  if (options.bias) check.vector("bias", *options.bias, b.columns);
}

constexpr bool suits_second_operand(Granularity granularity) {
  using enum Granularity;
  return granularity == tensor || granularity == column || granularity == block;
}

inline void check_second_granularity(const Checks& check, Granularity granularity) {
  if (suits_second_operand(granularity)) return;
  check.fail("b has granularity ", granularity, "; quantize b by 'tensor', 'column' or ",
             "(128, 128), or quantize a weight of [N, K] by 'row' and pass its .mT");
}

}  // namespace octavo
