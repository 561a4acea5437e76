#include "layers/fusion_checks.h"

#include "plan/layout.h"
#include "plan/row_cast_plan.h"

namespace octavo {
namespace {

void check_width(const Checks& check, std::string_view name, const View& view,
                 std::int64_t max_width) {
  const std::int64_t columns = view.shape.columns;
  if (columns == 0 || columns % kChunkLength != 0 || columns > max_width) {
    check.fail(name, " has ", columns, " features, but to be fused it needs a multiple of ",
               kChunkLength, " from ", kChunkLength, " to ", max_width);
  }
}

}  // namespace

void check_aligned_matrix(const Checks& check, std::string_view name, const View& view,
                          Shape shape) {
  check.float_view(name, view, shape);
  if (shape.elements() > 0 && !has_aligned_rows(view)) {
    check.fail(name, " needs contiguous rows that are aligned to ", kRowAlignmentBytes,
               " bytes; copy it");
  }
}

void check_fused_matrix(const Checks& check, std::string_view name, const View& view,
                        const View& like) {
  check_aligned_matrix(check, name, view, like.shape);
  if (view.dtype != like.dtype) {
    check.fail<TypeError>(name, " is ", view.dtype, ", but to be fused it must be ", like.dtype);
  }
}

void check_token_matrix(const Checks& check, std::string_view name, const View& view,
                        std::int64_t tokens) {
  check_width(check, name, view, kMaxGatedColumns);
  check_fused_matrix(check, name, view,
                     View::contiguous(nullptr, view.dtype, {1, tokens, view.shape.columns}));
}

RowNorm checked_norm(const Checks& check, const Norm& norm, const View& x) {
  check_width(check, "the norm's input", x, kMaxNormColumns);
  check_aligned_matrix(check, "the norm's input", x, x.shape);
  const Shape parameter{1, 1, x.shape.columns};
  if (norm.weight) check_aligned_matrix(check, "the norm's weight", *norm.weight, parameter);
  if (norm.bias) check_aligned_matrix(check, "the norm's bias", *norm.bias, parameter);
  const View& statistics = norm.statistics;
  check.output("the norm's statistics", statistics,
               {1, Norm::statistics_per_row(norm.is_centered), x.shape.rows});
  if (statistics.dtype != DType::float32) {
    check.fail<TypeError>("the norm's statistics are ", statistics.dtype, ", but must be float32");
  }
  return {.x = x,
          .weight = norm.weight.value_or(View{}),
          .weight_offset = norm.weight ? norm.weight_offset : 1.0F,
          .epsilon = norm.epsilon,
          .inverse_rms = static_cast<float*>(statistics.data),
          .mean = norm.is_centered && x.shape.rows > 0 ? statistics.at<float>(0, 1, 0) : nullptr,
          .bias = norm.bias.value_or(View{})};
}

GatedProduct checked_product(const Checks& check, const Gate& gate) {
  if (is_joined(gate.form) && gate.first.shape.columns % 2 != 0) {
    check.fail("gate and up have ", gate.first.shape.columns,
               " features together, but to be halved they need an even number");
  }
  const GateAndUp outputs = GateAndUp::of(gate.form, gate.first, gate.second);
  check_width(check, "gate's output", outputs.gate, kMaxGatedColumns);
  check_aligned_matrix(check, "gate's output", outputs.gate, outputs.gate.shape);
  if (gate.form != MlpForm::plain)
    check_fused_matrix(check, "up's output", outputs.up, outputs.gate);
  return {outputs.gate, outputs.up, gate.activation};
}

}  // namespace octavo
