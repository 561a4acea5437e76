#include "layers/pass.h"

#include "layers/fusion_checks.h"
#include "ops/fused_casts.h"

namespace octavo {
namespace {

std::string_view name_of(bool has_offsets, bool has_choices) {
  if (has_choices) return "experts";
  return has_offsets ? "grouped_linear" : "linear";
}

}  // namespace

Pass::Pass(const Context& context, Recipe recipe, std::int64_t tokens,
           const std::optional<Indices>& offsets, const std::optional<Choices>& choices)
    : Call(name_of(offsets.has_value(), choices.has_value()), context),
      casts_(RecipeCasts::of(recipe)),
      tokens_(tokens),
      rows_{tokens} {
  if ((offsets || choices) && recipe == Recipe::tensorwise) {
    check().fail("recipe is 'tensorwise', but experts take 'rowwise' or 'blockwise'");
  }
  if (choices) {
    rows_ = route(*this, *choices, tokens);
  } else if (offsets) {
    rows_.groups = lay_out_groups(*this, *offsets, tokens);
  }
}

void Pass::cast_tokens(std::string_view name, const View& tokens, const CastRequest& request) {
  if (!rows_.routing) return cast(*this, tokens, request);
  check_token_matrix(check(), name, tokens, tokens_);
  cast(*this, GatheredRows{tokens, rows_.routing->token_of_row, rows_.count}, request);
}

View Pass::take_rows_for(std::string_view name, const View& tokens) {
  if (!rows_.routing) return tokens;
  check_token_matrix(check(), name, tokens, tokens_);
  return take_values(tokens.dtype, matrix(tokens.shape.columns));
}

void Pass::deliver(const View& rows, const View& tokens) {
  if (rows_.routing) sum_by_token(*this, rows, *rows_.routing, tokens);
}

}  // namespace octavo
