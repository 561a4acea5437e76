#include "layers/adapter.h"

#include "layers/fusion_checks.h"
#include "ops/convert.h"
#include "ops/multiply.h"
#include "plan/row_cast_plan.h"

namespace octavo {
namespace {

/// T and dT are small sums of unknown size, so they take the 16 bits with the wider range.
constexpr DType kInner = DType::bfloat16;

}  // namespace

void check_adapter(const Checks& check, const Adapter& adapter, Shape out, std::int64_t features) {
  const std::int64_t rank = adapter.first.shape.rows;
  if (rank == 0 || features % kChunkLength != 0) {
    check.fail("an adapter of rank ", rank, " reads ", features,
               " features, but to be fused it needs a rank of 1 or more, and a multiple of ",
               kChunkLength, " features");
  }
  const Shape first{1, rank, features};
  const Shape second{1, out.columns, rank};
  check.float_view("an adapter's first factor", adapter.first, first);
  check.float_view("an adapter's second factor", adapter.second, second);
  check.float_view("an adapter's saved product", adapter.inner, {1, out.rows, rank});
  if (adapter.first_gradient) check.output("an adapter's gradient", *adapter.first_gradient, first);
  if (adapter.second_gradient)
    check.output("an adapter's gradient", *adapter.second_gradient, second);
}

LowRankTerm find_output_term(Call& call, const Adapter& adapter, const View& x) {
  check_aligned_matrix(call.check(), "an adapter's saved product", adapter.inner,
                       adapter.inner.shape);
  {
    const Call::Scope scope(call);
    const View kept =
        adapter.dropout ? half_precision_copy(call, x, x.dtype, 1, adapter.dropout) : x;
    multiply(call, {kept}, {in_half_precision(call, adapter.first, x.dtype)}, adapter.inner);
  }
  const float gain = adapter.scale * adapter.dropout.gain();
  return {adapter.inner, half_precision_copy(call, adapter.second, kInner, gain)};
}

AdapterProducts::AdapterProducts(Call& call, const std::optional<Adapter>& adapter,
                                 float multiplier)
    : call_(call), adapter_(adapter) {
  if (!adapter) return;
  gain_ = adapter->scale * adapter->dropout.gain() * multiplier;
  inner_gradient_ = call.take_codes(kInner, adapter->inner.shape);
}

void AdapterProducts::read_gradient(const View& gradient, bool passes_down) const {
  if (!adapter_) return;
  if (passes_down || adapter_->first_gradient) {
    const Call::Scope scope(call_);
    const View rows = in_half_precision(call_, gradient, half_precision_for(gradient.dtype));
    multiply(call_, {rows}, {transposed_copy(call_, adapter_->second, rows.dtype, gain_)},
             inner_gradient_);
  }
  if (adapter_->second_gradient) {
    const Call::Scope scope(call_);
    const View inner = transposed_copy(call_, adapter_->inner, kInner, gain_);
    multiply(call_, {transposed_copy(call_, gradient, kInner)}, {inner},
             *adapter_->second_gradient);
  }
}

LowRankTerm AdapterProducts::input_term() const {
  if (!adapter_) return {};
  return {inner_gradient_, transposed_copy(call_, adapter_->first, kInner), adapter_->dropout};
}

void AdapterProducts::find_first_gradient(const View& x, std::optional<View>& transposed) const {
  if (!adapter_ || !adapter_->first_gradient) return;
  call_.check().float_view("x", x, {1, inner_gradient_.shape.rows, adapter_->first.shape.columns});
  const Dropout& dropout = adapter_->dropout;
  if (!dropout && !transposed) transposed = transposed_copy(call_, x, kInner);
  const Call::Scope scope(call_);
  const View kept =
      transposed && !dropout ? *transposed : transposed_copy(call_, x, kInner, 1, dropout);
  multiply(call_, {transposed_copy(call_, inner_gradient_, kInner)}, {kept},
           *adapter_->first_gradient);
}

}  // namespace octavo
