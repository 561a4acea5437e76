#include "layers/head.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <string_view>

#include "layers/backward_products.h"
#include "ops/convert.h"
#include "plan/head_plan.h"
#include "plan/row_cast_plan.h"

namespace octavo {
namespace {

constexpr std::string_view kOperation = "linear_cross_entropy";
// The kernels index a row in 32 bits, and a block's last loads may hang over its end.
constexpr std::int64_t kMaxVocabulary = std::numeric_limits<int>::max() / 2;

View row_slice(const View& view, std::int64_t first, std::int64_t count) {
  return column_slice(view.transposed(), first, count).transposed();
}

void check_head(const Checks& check, const Head& head, const HeadGradients& gradients) {
  const Shape x = head.x.shape;
  const std::int64_t vocabulary = head.weight.shape.rows;
  check.float_view("x", head.x);
  check.float_view("weight", head.weight, {1, vocabulary, x.columns});
  if (vocabulary < 1 || vocabulary > kMaxVocabulary) {
    check.fail("weight has ", vocabulary, " rows, but must have 1 to ", kMaxVocabulary);
  }
  if (head.bias) check.vector("bias", *head.bias, vocabulary);
  if (head.targets.classes.count != x.rows) {
    check.fail("target has ", head.targets.classes.count, " elements, but x has ", x.rows, " rows");
  }
  if (gradients.x) check.output("the input's gradient", *gradients.x, x);
  if (gradients.weight) check.output("the weight's gradient", *gradients.weight, head.weight.shape);
  if (gradients.bias) check.output("the bias's gradient", *gradients.bias, {1, 1, vocabulary});
}

void check_classes(const Checks& check, const Targets& targets, std::int64_t vocabulary) {
  for (std::int64_t token = 0; token < targets.classes.count; ++token) {
    const std::int64_t target = targets.classes[token];
    if (target == targets.ignored || (target >= 0 && target < vocabulary)) continue;
    check.fail("target has ", target, " for token ", token, ", but a class must be from 0 to ",
               vocabulary - 1, ", or be ignore_index, ", targets.ignored);
  }
}

/// One pass over the tokens, span by span and chunk by chunk.
class HeadPass {
 public:
  /// `weights` and `losses` are as in a TokenLossJob.
  HeadPass(LayerCall& pass, const Head& head, const float* weights, float* losses,
           const HeadGradients& gradients)
      : pass_(pass), head_(head), weights_(weights), losses_(losses), gradients_(gradients) {
    check_head(pass.check(), head, gradients);
    if (!pass.is_on_gpu()) check_classes(pass.check(), head.targets, vocabulary());
    plan_ = plan_head(tokens(), head.x.shape.columns, vocabulary());
  }

  void run() {
    const Call::Scope scope(pass_);
    const std::int64_t chunks = ceil_div(tokens(), plan_.chunk_tokens);
    // Without tokens, one empty span still zeroes dW.
    const std::int64_t spans = std::max<std::int64_t>(1, ceil_div(tokens(), plan_.span_tokens));
    pass_.expect_products(static_cast<int>(3 * chunks + spans));
    if (!has_one_span()) cast_weight();
    weight_ = in_half_precision(pass_, head_.weight, half_precision_for(head_.dtype));
    if (gradients_.bias) chunk_bias_gradients_ = pass_.take_floats({1, chunks, vocabulary()});

    const View out = gradients_.weight.value_or(View{});
    const bool sums_apart = gradients_.weight && spans > 1 && out.dtype != DType::float32;
    const View sum = sums_apart ? pass_.take_floats(out.shape) : out;
    for (std::int64_t span = 0; span < spans; ++span) run_span(span * plan_.span_tokens, sum);
    if (sums_apart) convert(pass_, {sum, out});
    if (gradients_.bias) {
      pass_.run(&Backend::sum_rows, chunk_bias_gradients_, *gradients_.bias, Groups{});
    }
  }

 private:
  std::int64_t tokens() const { return head_.x.shape.rows; }
  std::int64_t vocabulary() const { return head_.weight.shape.rows; }

  bool has_one_span() const { return tokens() <= plan_.span_tokens; }

  void cast_weight() {
    if (gradients_.x) weight_codes_ = cast_transposed(pass_, head_.weight);
  }

  QuantizedView take_form(std::int64_t rows, std::int64_t columns) const {
    const RecipeCasts& casts = pass_.casts();
    return pass_.take_operand(casts.gradient_dtype, {1, rows, columns}, casts.gradient);
  }

  void run_span(std::int64_t first, const View& weight_gradient) {
    const Call::Scope scope(pass_);
    const std::int64_t count = std::min(plan_.span_tokens, tokens() - first);
    QuantizedView x;
    TokenFolds folds;
    QuantizedView for_weight;
    if (gradients_.weight) {
      x = cast_transposed(pass_, row_slice(head_.x, first, count));
      folds = TokenFolds::of(pass_, x.scale);
      for_weight = take_form(vocabulary(), count);
    }
    {
      // With one span, dW is written after the last chunk, so until then its memory is workspace.
      const Call::Scope chunks(pass_, has_one_span() ? gradients_.weight : std::nullopt);
      if (has_one_span()) cast_weight();
      for (std::int64_t offset = 0; offset < count; offset += plan_.chunk_tokens) {
        const std::int64_t length = std::min(plan_.chunk_tokens, count - offset);
        std::optional<CastTarget> part;
        if (gradients_.weight) {
          part = folded_into(for_weight, folds.folds, pass_.casts())
                     .column_slice(offset, length)
                     .transposed();
        }
        run_chunk(first + offset, length, part);
      }
    }
    if (!gradients_.weight) return;
    folds.find_weight_gradient(pass_, for_weight, second_operand(pass_, x), weight_gradient,
                               first == 0 ? Store::overwrite : Store::add);
  }

  /// `for_weight` is the chunk's part of the span's transposed form.
  void run_chunk(std::int64_t first, std::int64_t count,
                 const std::optional<CastTarget>& for_weight) {
    const Call::Scope scope(pass_);
    const Logits logits{find_logits(row_slice(head_.x, first, count)), head_.transform,
                        Smoothing::of(head_.label_smoothing, vocabulary()),
                        pass_.take_array<TokenSoftmax>(count)};
    pass_.run(&Backend::find_token_losses,
              TokenLossJob{logits, head_.targets, first, weights_, losses_});

    CastRequest request;
    const QuantizedView for_input = gradients_.x ? take_form(count, vocabulary()) : QuantizedView{};
    if (gradients_.x) request.add(folded_into(for_input, weight_codes_.scale, pass_.casts()));
    if (for_weight) request.add(*for_weight);
    if (gradients_.bias) {
      request.column_sums = row_slice(chunk_bias_gradients_, first / plan_.chunk_tokens, 1);
    }
    cast_gradient(logits, request);
    if (!gradients_.x) return;
    multiply(pass_, Operand::of(for_input), second_operand(pass_, weight_codes_),
             row_slice(*gradients_.x, first, count));
  }

  View find_logits(const View& rows) const {
    // Trained logits lie near 30, where bfloat16's steps of 1/8 would bias the loss upwards.
    const View logits = pass_.take_codes(DType::float16, {1, rows.shape.rows, vocabulary()});
    const Call::Scope scope(pass_);
    const Operand x{in_half_precision(pass_, rows, weight_.dtype)};
    const auto multiply_columns = [&](std::int64_t first, std::int64_t count) {
      if (count == 0) return;
      MatmulOptions options;
      if (head_.bias) options.bias = column_slice(*head_.bias, first, count);
      multiply(pass_, x, {row_slice(weight_, first, count)}, column_slice(logits, first, count),
               options);
    };
    // TMA stores only rows of whole chunks, so an odd vocabulary's last few columns go apart.
    const std::int64_t rest = vocabulary() % kChunkLength;
    multiply_columns(0, vocabulary() - rest);
    multiply_columns(vocabulary() - rest, rest);
    return logits;
  }

  void cast_gradient(const Logits& logits, const CastRequest& request) const {
    if (request.is_empty()) return;
    const View tile_sums = take_tile_sums(pass_, request, logits.values.shape);
    const LogitGradientJob job{.logits = logits,
                               .forms = request.forms(),
                               .tile_column_sums = static_cast<float*>(tile_sums.data),
                               .reset = pass_.take_counter_reset()};
    pass_.run(&Backend::cast_logit_gradient, job);
    finish_column_sums(pass_, request, tile_sums);
  }

  LayerCall& pass_;
  const Head& head_;
  const float* weights_;
  float* losses_;
  const HeadGradients& gradients_;
  HeadPlan plan_;
  View weight_;                 ///< in 16 bits, for the logits
  QuantizedView weight_codes_;  ///< for dX
  View chunk_bias_gradients_;
};

}  // namespace

void find_token_losses(const Head& head, float* losses, const Context& context) {
  LayerCall pass(kOperation, context, Recipe::backward, head.x.shape.rows);
  HeadPass(pass, head, nullptr, losses, {}).run();
}

void differentiate_token_losses(const Head& head, const float* incoming,
                                const HeadGradients& gradients, const Context& context) {
  LayerCall pass(kOperation, context, Recipe::backward, head.x.shape.rows);
  HeadPass(pass, head, incoming, nullptr, gradients).run();
}

void find_reduced_loss(const Head& head, bool is_mean, const ReducedLoss& out,
                       const Context& context) {
  LayerCall pass(kOperation, context, Recipe::backward, head.x.shape.rows);
  auto* const losses = pass.take_array<float>(head.x.shape.rows);
  HeadPass(pass, head, nullptr, losses, out.of_sum).run();
  pass.run(&Backend::sum_losses,
           LossSumJob{losses, head.targets, is_mean, out.loss, out.gradient_factor});
}

void differentiate_reduced_loss(const ReducedLoss& saved, const float* incoming,
                                const HeadGradients& gradients, const Context& context) {
  Call call(kOperation, context);
  for (const auto member : {&HeadGradients::x, &HeadGradients::weight, &HeadGradients::bias}) {
    const std::optional<View>& out = gradients.*member;
    if (!out) continue;
    const View of_sum = (saved.of_sum.*member).value_or(View{});
    call.check().float_view("a saved gradient", of_sum);
    call.check().output("a gradient", *out, of_sum.shape);
    convert(call, {.from = of_sum, .to = *out, .factors = {incoming, saved.gradient_factor}});
  }
}

}  // namespace octavo
