#include "graph/pipeline.h"

#include <algorithm>
#include <array>
#include <utility>

#include "graph/passes/passes.h"
#include "graph/rewriter.h"
#include "octavo/error.h"

namespace octavo::graph {
namespace {

/// These passes run in turn until none of them changes the graph.
constexpr std::array kPasses{&kCancelViews, &kFoldConstants, &kShareRepeats, &kMoveViews,
                             &kFoldScales,  &kFuseEpilogues, &kFuseAmax,     &kFuseFp8Results};
/// These run when an invariant that they restore is needed, and may not hold.
constexpr std::array kNormalizingPasses{&kFormProducts, &kDropDeadNodes, &kNormalizeLayouts};

/// The invariants, in the order in which they are restored.
constexpr std::array kInvariants{Invariant::lowerable, Invariant::no_dead_nodes,
                                 Invariant::true_strides, Invariant::kernel_layouts};

/// Graphs settle in their second or third round. The limit only keeps the time linear.
constexpr int kMaxRounds = 8;

std::vector<std::string> fusions_of(const ScaledProduct& product, bool has_amax) {
  std::vector<std::string> fusions;
  if (product.has_bias) fusions.emplace_back("bias");
  if (product.has_residual) fusions.emplace_back("residual");
  if (product.activation) fusions.push_back(text(*product.activation));
  if (product.has_out_scale) fusions.emplace_back("fp8_result");
  if (has_amax) fusions.emplace_back("amax");
  return fusions;
}

class Pipeline {
 public:
  Pipeline(const Graph& graph, std::span<const std::string> without) : without_(without) {
    // Passes add nodes before others drop them.
    for (Graph* room : {&graph_, &next_}) room->reserve(3 * graph.size());
    graph_ = graph;

    verify_graph("before the passes");
    for (Value value = 0; value < graph.size(); ++value) {
      const Node& node = graph[value];
      if (node.as<Product>() != nullptr || node.as<ScaledProduct>() != nullptr) {
        products_.push_back({node.origin, value, {}});
      }
    }
  }

  Rewritten finish() && {
    const int passes = std::ssize(kPasses);
    for (int turn = 0; turn < kMaxRounds * passes && quiet_turns_ < passes; ++turn) {
      ++quiet_turns_;
      const GraphPass& pass = *kPasses[turn % passes];
      if (!is_left_out(pass)) run(pass);
    }
    for (const Invariant invariant : kInvariants) restore(invariant);
    std::vector<ProductReport> products = report();
    return {std::move(graph_), std::move(products), std::move(passes_run_)};
  }

 private:
  /// A product of the input graph, and its value in the current one.
  struct Followed {
    int origin;
    Value value;
    Refusal refusal;
  };

  bool is_left_out(const GraphPass& pass) const {
    return std::ranges::find(without_, pass.name) != without_.end();
  }

  const GraphPass* normalizing_pass(Invariant invariant) const {
    for (const GraphPass* pass : kNormalizingPasses) {
      if (pass->restores.has(invariant) && !is_left_out(*pass)) return pass;
    }
    return nullptr;
  }

  void restore(Invariant invariant) {
    const GraphPass* pass = normalizing_pass(invariant);
    if (pass != nullptr && !holding_.has(invariant)) run(*pass);
  }

  void run(const GraphPass& pass) {
    for (const Invariant invariant : kInvariants) {
      if (pass.needs.has(invariant)) restore(invariant);
    }
    next_.clear();
    Rewriter rewriter(graph_, next_);
    pass.run(rewriter);
    follow_products(rewriter);
    if (rewriter.changed()) {
      std::swap(graph_, next_);
      holding_ = holding_ & pass.keeps;
      quiet_turns_ = 0;
    }
    holding_ = holding_ | pass.restores;
    passes_run_.emplace_back(pass.name);
    verify_graph("after the pass " + passes_run_.back());
  }

  /// An invariant that nothing could restore has to hold all along.
  void verify_graph(const std::string& culprit) const {
    Invariants due = holding_;
    for (const Invariant invariant : kInvariants) {
      if (normalizing_pass(invariant) == nullptr) due = due | Invariants{invariant};
    }
    verify(graph_, due, culprit);
  }

  void follow_products(const Rewriter& rewriter) {
    for (Followed& product : products_) {
      if (product.value == Rewriter::kDropped) continue;
      if (const Refusal* refusal = rewriter.refusal(product.value)) product.refusal = *refusal;
      if (rewriter.changed()) product.value = rewriter.successor(product.value);
    }
  }

  std::vector<ProductReport> report() const {
    std::vector<bool> has_amax(graph_.size());
    for (const Node& node : graph_.nodes()) {
      if (node.as<ProductAmax>() != nullptr) has_amax[node.operands[0]] = true;
    }
    std::vector<ProductReport> reports;
    reports.reserve(products_.size());
    for (const auto& [origin, value, refusal] : products_) {
      if (value == Rewriter::kDropped) {
        reports.push_back(
            {origin, false, false, "nothing reads its result, so it was dropped", {}});
      } else if (const auto* product = graph_[value].as<ScaledProduct>()) {
        reports.push_back({origin, true, true, {}, fusions_of(*product, has_amax[value])});
      } else {
        reports.push_back({origin, false, refusal.has_fp8_operand, refusal.reason, {}});
      }
    }
    return reports;
  }

  Graph graph_;
  Graph next_;
  std::span<const std::string> without_;
  Invariants holding_{Invariant::true_strides, Invariant::lowerable};
  int quiet_turns_ = 0;  ///< since the last change
  std::vector<Followed> products_;
  std::vector<std::string> passes_run_;
};

void check_pass_name(const std::string& name) {
  std::string names;
  for (const auto passes : {std::span<const GraphPass* const>(kPasses), {kNormalizingPasses}}) {
    for (const GraphPass* pass : passes) {
      if (pass->name == name) return;
      names += (names.empty() ? "" : ", ") + std::string(pass->name);
    }
  }
  throw ValueError("octavo.graph.rewrite: without names '" + name + "', but the passes are " +
                   names);
}

}  // namespace

Rewritten rewrite(const Graph& graph, std::span<const std::string> without) {
  for (const std::string& name : without) check_pass_name(name);
  return Pipeline(graph, without).finish();
}

}  // namespace octavo::graph
