#include "layers/fusion_checks.h"

#include "plan/layout.h"
#include "plan/row_cast_plan.h"

namespace octavo {
namespace {

void check_width(const Checks& check, std::string_view name, const View& view, std::int64_t most) {
  const std::int64_t columns = view.shape.columns;
  if (columns == 0 || columns % kChunkLength != 0 || columns > most) {
    check.fail(name, " has ", columns, " features, but to be fused it needs a multiple of ",
               kChunkLength, " from ", kChunkLength, " to ", most);
  }
}

}  // namespace

void check_fused_matrix(const Checks& check, std::string_view name, const View& view,
                        const View& like) {
  check.float_view(name, view, like.shape);
  if (view.dtype != like.dtype) {
    check.fail<TypeError>(name, " is ", view.dtype, ", but to be fused it must be ", like.dtype);
  }
  if (view.shape.elements() > 0 && !has_aligned_rows(view)) {
    check.fail(name, " needs contiguous rows that are aligned to ", kRowAlignmentBytes,
               " bytes; copy it");
  }
}

void check_token_matrix(const Checks& check, std::string_view name, const View& view,
                        std::int64_t tokens) {
  check_width(check, name, view, kMostGatedColumns);
  check_fused_matrix(check, name, view,
                     View::contiguous(nullptr, view.dtype, {1, tokens, view.shape.columns}));
}

RmsNorm checked_norm(const Checks& check, const Norm& norm, const View& x) {
  check_width(check, "the norm's input", x, kMostNormColumns);
  check_fused_matrix(check, "the norm's input", x, x);
  check_fused_matrix(check, "the norm's weight", norm.weight,
                     View::contiguous(nullptr, x.dtype, {1, 1, x.shape.columns}));
  check.output("the norm's statistics", norm.inverse_rms, {1, 1, x.shape.rows});
  if (norm.inverse_rms.dtype != DType::float32) {
    check.fail<TypeError>("the norm's statistics are ", norm.inverse_rms.dtype,
                          ", but must be float32");
  }
  return {x, norm.weight, norm.weight_offset, norm.epsilon,
          static_cast<float*>(norm.inverse_rms.data)};
}

void check_gated_product(const Checks& check, const GatedProduct& product) {
  check_width(check, "gate's output", product.gate, kMostGatedColumns);
  check_fused_matrix(check, "gate's output", product.gate, product.gate);
  if (is_gated(product.activation)) {
    check_fused_matrix(check, "up's output", product.up, product.gate);
  } else if (product.row_weights != nullptr) {
    check.fail("experts need a gated activation");
  }
}

}  // namespace octavo
