// Divides rows into groups, and brings tokens to their experts and back.
#pragma once

#include <cstdint>
#include <optional>

#include "ops/call.h"

namespace octavo {

/// Builds the groups' tables. Only the CPU refuses bad offsets: the host never reads a GPU's, so
/// those are clamped.
Groups lay_out_groups(Call& call, const Indices& offsets, std::int64_t rows);

/// The experts that each token goes to. One that doesn't exist adds nothing, and has no gradient.
struct Choices {
  Indices experts;  ///< token after token
  View weights;     ///< one row, in the same order
  std::int64_t per_token = 0;
  std::int64_t expert_count = 0;
};

/// The rows that a layer's products work on: its tokens, or else their choices.
struct LayerRows {
  std::int64_t count = 0;
  Groups groups = {};
  std::optional<Routing> routing = {};
};

LayerRows route(Call& call, const Choices& choices, std::int64_t tokens);

/// Sums each token's choices. `rows` has a row for each choice, and `out` one for each token.
void sum_by_token(Call& call, const View& rows, const Routing& routing, const View& out);

}  // namespace octavo
