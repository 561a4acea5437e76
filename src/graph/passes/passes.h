// The passes, each with the invariants that it needs and those that it keeps.
#pragma once

#include <string_view>

#include "graph/invariants.h"

namespace octavo::graph {

class Rewriter;

struct Pass {
  std::string_view name;
  void (*run)(Rewriter&) = nullptr;
  Invariants needs = {};
  /// These hold afterwards if they held before.
  Invariants keeps = {};
  /// These hold afterwards in any case, which makes it their normalizing pass.
  Invariants restores = {};
};

extern const Pass kCancelViews;
extern const Pass kFoldConstants;
extern const Pass kShareRepeats;
extern const Pass kMoveViews;
extern const Pass kFoldScales;
extern const Pass kFuseEpilogues;
extern const Pass kFuseAmax;
extern const Pass kFuseFp8Results;

extern const Pass kFormProducts;
extern const Pass kNormalizeLayouts;
extern const Pass kDropDeadNodes;

}  // namespace octavo::graph
