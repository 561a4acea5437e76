#include "ops/rotary.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "ops/call.h"

namespace octavo {
namespace {

constexpr std::string_view kOperation = "rotate_heads";

/// Checks the arguments of one pass against its first tensor, and puts them as the jobs take them.
class RotaryChecks {
 public:
  RotaryChecks(const Checks& check, const RotaryOptions& options, Shape head)
      : check_(check), head_(head), over_all_heads_(options.over_all_heads) {
    std::int64_t rotary_size = 0;
    if (options.tables) {
      const auto& [cos, sin] = *options.tables;
      tables_ = {table("cos", cos, cos), table("sin", sin, cos)};
      rotary_size = cos.shape.columns * (options.half_tables ? 2 : 1);
    }
    if (!can_rotate(head.columns, rotary_size, 1)) {
      check.fail("the tables rotate ", rotary_size, " of a head's ", head.columns,
                 " features, but must rotate an even number of them, in a head of 1 to ",
                 kMaxHeadSize, "; can_rotate() tells which sizes are taken");
    }
    layout_ = {static_cast<int>(head.columns), static_cast<int>(rotary_size), options.pairs,
               options.half_tables};
  }

  const RotaryTables& tables() const { return tables_; }

  /// With no heads yet.
  RotaryShape shape(bool has_norm) const {
    return {head_.batches, head_.rows, {}, layout_, over_all_heads_ && has_norm};
  }

  void input(std::string_view name, const HeadsView& view, std::int64_t heads) const {
    if (view.first.shape != head_ || view.heads != heads) {
      const Shape own = view.first.shape;
      check_.fail(name, " has the shape [", own.batches, ", ", own.rows, ", ", view.heads, ", ",
                  own.columns, "], but must be [", head_.batches, ", ", head_.rows, ", ", heads,
                  ", ", head_.columns, "]; q and k may differ only in their numbers of heads");
    }
    if (head_.batches * head_.rows * heads >= kMaxRotaryHeads) {
      check_.fail(name, " has ", head_.batches * head_.rows * heads,
                  " heads over all its tokens, but must have fewer than 2^30; split the batch");
    }
    if (heads > 0) check_.float_view(name, view.first);
  }

  void output(std::string_view name, const HeadsView& view, std::int64_t heads) const {
    input(name, view, heads);
    if (heads > 0) check_.output(name, view.first, head_);
  }

  /// `shape` has all its heads.
  void team_size(const RotaryShape& shape) const {
    const std::int64_t heads = std::ranges::max(shape.heads);
    if (shape.over_all_heads && !can_rotate(layout_.size, layout_.rotary_size, heads)) {
      check_.fail("the norm spans ", heads, " heads of ", layout_.size,
                  " features, but can span at most ", kMaxTeamThreads / layout_.lanes(),
                  "; apply it apart, and pass no norm");
    }
  }

  HeadNorm norm(HeadNorm norm, std::int64_t heads) const {
    norm.weight = parameter("the norm's weight", norm.weight, heads);
    norm.bias = parameter("the norm's bias", norm.bias, heads);
    return norm;
  }

 private:
  View table(std::string_view name, View view, const View& cos) const {
    check_.float_view(name, view);
    if (view.dtype != cos.dtype) {
      check_.fail<TypeError>(name, " is ", view.dtype, ", but must be ", cos.dtype,
                             ", as cos is; cast one of them");
    }
    const Shape wanted{head_.batches, head_.rows, cos.shape.columns};
    if (view.shape != wanted && view.shape != Shape{1, wanted.rows, wanted.columns}) {
      check_.fail(name, " has the shape ", view.shape, ", but must be ", wanted,
                  ", or have one batch for all: a row for each token");
    }
    if (view.shape.batches == 1) view.strides.batch = 0;
    return view;
  }

  View parameter(std::string_view name, View view, std::int64_t heads) const {
    if (view.data == nullptr) return {};
    check_.float_view(name, view);
    const std::int64_t size = head_.columns;
    const Shape by_head{1, heads, size};
    if (view.shape == Shape{1, 1, heads * size}) {
      view.strides.row = size * view.strides.column;
    } else if (view.shape == Shape{1, 1, size} && !over_all_heads_) {
      view.strides.row = 0;
    } else if (view.shape != by_head) {
      check_.fail(name, " has the shape ", view.shape, ", but must be ", by_head,
                  " or a vector of ", over_all_heads_ ? heads * size : size);
    }
    view.shape = by_head;
    return view;
  }

  const Checks& check_;
  Shape head_;
  bool over_all_heads_;
  HeadLayout layout_;
  RotaryTables tables_;
};

void check_count(const Checks& check, std::size_t count) {
  if (count == 0 || count > kRotaryTensors) {
    check.fail("it got ", count, " tensors, but takes one or two: q and k");
  }
}

void run_rotation(const Call& call, RotaryJob& job, const RotaryShape& shape) {
  job.plan = plan_rotary(shape, call.reproducible_processors());
  if (job.plan.blocks() > 0) call.run(&Backend::rotate_heads, job);
}

/// Workspace for the partial sums of a parameter's gradient, if that is wanted.
View take_shares(Call& call, const std::optional<View>& gradient, const View& parameter,
                 const RotaryPlan& plan, std::size_t tensor) {
  if (!gradient || gradient->shape.elements() == 0) return {};
  const Shape by_head = parameter.shape;
  const bool is_shared = gradient->shape.elements() == by_head.columns;
  const Shape shape = is_shared ? Shape{plan.tensors.at(tensor).blocks, 1, by_head.columns}
                                : Shape{plan.runs, by_head.rows, by_head.columns};
  call.check().float_view("a gradient of the norm", *gradient);
  if (gradient->shape.elements() != shape.rows * shape.columns || !is_row_major(*gradient) ||
      (gradient->shape.rows > 1 && gradient->strides.row != gradient->shape.columns)) {
    call.check().fail("a gradient of the norm has the shape ", gradient->shape,
                      ", but must be contiguous, and have the shape of its parameter");
  }
  return call.take_floats(shape);
}

void sum_shares(const Call& call, const View& shares, const std::optional<View>& gradient) {
  const std::int64_t columns = shares.shape.rows * shares.shape.columns;
  if (!gradient || columns == 0) return;
  call.run(&Backend::sum_rows,
           View::contiguous(shares.data, shares.dtype, {1, shares.shape.batches, columns}),
           View::contiguous(gradient->data, gradient->dtype, {1, 1, columns}), Groups{});
}

/// Without a norm, the backward pass only rotates the gradient back.
void rotate_back(const Call& call, const RotaryChecks& check,
                 std::span<const RotaryBackward> tensors) {
  RotaryJob job{.tensors = {}, .tables = check.tables(), .is_transposed = true, .plan = {}};
  RotaryShape shape = check.shape(false);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const RotaryBackward& tensor = tensors[i];
    if (tensor.norm || !tensor.x_gradient) continue;
    job.tensors.at(i) = {tensor.gradient, *tensor.x_gradient, false, {}};
    shape.heads.at(i) = tensor.gradient.heads;
  }
  run_rotation(call, job, shape);
}

void differentiate_norms(Call& call, const RotaryChecks& check,
                         std::span<const RotaryBackward> tensors) {
  RotaryGradientJob job{.tensors = {}, .tables = check.tables(), .plan = {}};
  RotaryShape shape = check.shape(true);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [x, norm, gradient, x_gradient, weight_gradient, bias_gradient] = tensors[i];
    if (!norm || !(x_gradient || weight_gradient || bias_gradient)) continue;
    check.input("x", x, gradient.heads);
    job.tensors.at(i) = {
        x, check.norm(*norm, x.heads), gradient, x_gradient.value_or(HeadsView{}), {}, {}};
    shape.heads.at(i) = x.heads;
  }
  check.team_size(shape);
  job.plan = plan_rotary(shape, call.reproducible_processors());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    RotaryGradientJob::Tensor& own = job.tensors.at(i);
    own.weight_shares = take_shares(call, tensors[i].weight_gradient, own.norm.weight, job.plan, i);
    own.bias_shares = take_shares(call, tensors[i].bias_gradient, own.norm.bias, job.plan, i);
  }
  if (job.plan.blocks() > 0) call.run(&Backend::find_rotary_gradient, job);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    sum_shares(call, job.tensors.at(i).weight_shares, tensors[i].weight_gradient);
    sum_shares(call, job.tensors.at(i).bias_shares, tensors[i].bias_gradient);
  }
}

}  // namespace

void rotary_forward(std::span<const RotaryForward> tensors, const RotaryOptions& options,
                    const Context& context) {
  const Call call(kOperation, context);
  check_count(call.check(), tensors.size());
  const RotaryChecks check(call.check(), options, tensors.front().x.first.shape);
  RotaryJob job{.tensors = {}, .tables = check.tables(), .is_transposed = false, .plan = {}};
  RotaryShape shape = check.shape(std::ranges::any_of(
      tensors, [](const RotaryForward& each) { return each.norm.has_value(); }));
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const auto& [x, norm, y] = tensors[i];
    check.input(i == 0 ? "q" : "k", x, x.heads);
    check.output("the output", y, x.heads);
    job.tensors.at(i) = {x, y, norm.has_value(), norm ? check.norm(*norm, x.heads) : HeadNorm{}};
    shape.heads.at(i) = x.heads;
  }
  check.team_size(shape);
  run_rotation(call, job, shape);
}

void rotary_backward(std::span<const RotaryBackward> tensors, const RotaryOptions& options,
                     const Context& context) {
  Call call(kOperation, context);
  check_count(call.check(), tensors.size());
  const RotaryChecks check(call.check(), options, tensors.front().gradient.first.shape);
  for (const RotaryBackward& tensor : tensors) {
    const std::int64_t heads = tensor.gradient.heads;
    check.input("the gradient", tensor.gradient, heads);
    if (tensor.x_gradient) check.output("the gradient of x", *tensor.x_gradient, heads);
  }
  rotate_back(call, check, tensors);
  differentiate_norms(call, check, tensors);
}

}  // namespace octavo
