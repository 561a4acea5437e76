// Fuses max(abs(result)) into the scaled product that computes the result.
#include "graph/passes/passes.h"
#include "graph/rewriter.h"
#include "graph/uses.h"

namespace octavo::graph {
namespace {

void fuse_amax(Rewriter& rewriter) {
  const Graph& before = rewriter.before();
  const Uses uses(before);
  std::vector<bool> is_measured(before.size());
  rewriter.apply([&](Value old) -> std::optional<Value> {
    const Node& node = before[old];
    if (node.as<ProductAmax>() != nullptr) is_measured[node.operands[0]] = true;
    if (node.as<Max>() == nullptr) return std::nullopt;
    const Node& magnitudes = before[uses.source(node.operands[0])];
    if (magnitudes.as<Abs>() == nullptr) return std::nullopt;
    const Value product = uses.source(magnitudes.operands[0]);
    if (before[product].as<ScaledProduct>() == nullptr) return std::nullopt;

    const DType stored = before.type_of(product).dtype;
    const DType wanted = before.type_of(old).dtype;
    // Rounding is monotonic, so the rounded amax is the amax of the result as it is stored.
    const Value amax = rewriter.as_dtype(rewriter.product_amax(rewriter.moved(product)), stored);
    // A second reader gets a copy, so that `share_repeats` can merge the product's amax nodes.
    const bool is_first = !is_measured[product];
    is_measured[product] = true;
    return is_first ? rewriter.as_dtype(amax, wanted) : rewriter.cast(amax, wanted);
  });
}

}  // namespace

constexpr GraphPass kFuseAmax{
    .name = "fuse_amax",
    .run = fuse_amax,
    .needs = {Invariant::lowerable},
    .keeps = {Invariant::true_strides, Invariant::kernel_layouts, Invariant::lowerable},
};

}  // namespace octavo::graph
