// The passes, each with the invariants that it needs and those that it keeps.
#pragma once

#include <string_view>

#include "graph/invariants.h"

namespace octavo::graph {

class Rewriter;

struct GraphPass {
  std::string_view name;
  void (*run)(Rewriter&) = nullptr;
  Invariants needs = {};
  /// The invariants that hold afterwards if they held before.
  Invariants keeps = {};
  /// The invariants that always hold afterwards. The pipeline runs this pass when it needs one.
  Invariants restores = {};
};

extern const GraphPass kCancelViews;
extern const GraphPass kFoldConstants;
extern const GraphPass kShareRepeats;
extern const GraphPass kMoveViews;
extern const GraphPass kFoldScales;
extern const GraphPass kFuseEpilogues;
extern const GraphPass kFuseAmax;
extern const GraphPass kFuseFp8Results;

extern const GraphPass kFormProducts;
extern const GraphPass kNormalizeLayouts;
extern const GraphPass kDropDeadNodes;

}  // namespace octavo::graph
