// A factor for each element of a tensor, kept as the few entries that its elements share.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "graph/rewriter.h"

namespace octavo::graph {

/// For each axis, how many neighbours share an entry. 0 stands for all of them.
using Runs = std::vector<std::int64_t>;

/// A scale, in symbolic form. The functions below add nodes on its entries alone. They return
/// nothing where no `Length` can count the entries of their result.
struct Scale {
  /// The factors, in the row-major order of `counts` but of any shape. If absent, the factor is 1.
  std::optional<Value> entries;
  Lengths shape;   ///< of the tensor that it scales
  Runs runs;       ///< 0 exactly where the count is 1
  Lengths counts;  ///< of entries along each axis
};

Scale unit_scale(const Lengths& shape);
/// A scale with an entry for each element.
Scale scale_of(const Graph& graph, Value entries);
/// The entries as a tensor with the shape of their counts.
Value entries_of(Rewriter& rewriter, const Scale& scale);

/// The same factors in shorter runs. Each of `runs` divides the one that it replaces.
std::optional<Scale> refined(Rewriter& rewriter, Scale scale, const Runs& runs);

Scale broadcast(Scale scale, const Lengths& shape);
/// The scale of a view of the scaled tensor.
std::optional<Scale> viewed(Rewriter& rewriter, const Scale& scale, const Operation& view,
                            const Lengths& shape);

/// Both compute in float32.
Scale reciprocal(Rewriter& rewriter, Scale scale);
std::optional<Scale> multiplied(Rewriter& rewriter, const Scale& left, const Scale& right);

}  // namespace octavo::graph
