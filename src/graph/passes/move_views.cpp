// Recognizes dequantization, and moves the views that follow it onto the codes and the scale.
//
// Scalings and views alternate in a block scale's reshape, multiply and reshape, so one walk does
// both. It adds its nodes beside the old ones. Only a product that the kernel can take reads the
// new nodes, through two `Dequantize` nodes. Every other reader keeps its old operands.
#include <string>
#include <unordered_map>
#include <utility>

#include "graph/dequantized.h"
#include "graph/passes/passes.h"

namespace octavo::graph {
namespace {

template <typename Known>
const Known* find(const std::unordered_map<Value, Known>& known, Value value) {
  const auto place = known.find(value);
  return place == known.end() ? nullptr : &place->second;
}

bool is_scaling(const Node& node) {
  const auto* arithmetic = node.as<Arithmetic>();
  return arithmetic != nullptr && arithmetic->kind != Arithmetic::add;
}

bool consumes_fp8(const Node& node) {
  if (const auto* outside = node.as<Outside>()) return outside->consumes_fp8;
  return node.as<Product>() != nullptr || node.as<ScaledProduct>() != nullptr ||
         node.as<ProductAmax>() != nullptr;
}

/// Names, for a report, the node that breaks a chain of dequantization.
std::string describe(const Node& node) {
  if (const auto* outside = node.as<Outside>()) return outside->name;
  if (const auto* arithmetic = node.as<Arithmetic>()) {
    if (arithmetic->kind == Arithmetic::add) return "an addition";
    if (arithmetic->kind == Arithmetic::divide) return "a division by it";
  }
  if (node.as<Clamp>() != nullptr) return "a clamp";
  if (node.as<MarkInfinities>() != nullptr) return "a masked_fill";
  if (node.as<Activate>() != nullptr) return "an activation";
  if (node.as<Abs>() != nullptr) return "an abs";
  if (node.as<Max>() != nullptr) return "a max";
  return "a step that leaves its scale's blocks uncountable";
}

class ViewMover {
 public:
  explicit ViewMover(Rewriter& rewriter)
      : rewriter_(rewriter), before_(rewriter.before()), lost_at_(before_.size()) {}

  std::optional<Value> visit(Value old) {
    const Node& node = before_[old];
    if (node.as<Product>() != nullptr) return visit_product(old);
    if (consumes_fp8(node) || is_codes(old)) return std::nullopt;
    if (std::optional<Scale> scale = follow_spread(old)) spread_.emplace(old, *std::move(scale));
    if (std::optional<Dequantized> dequantized = follow_codes(old)) {
      // An empty tensor needs no scale, and its scale no longer shows the blocks.
      if (element_count(shape_of(old)) == 0) dequantized->scale = unit_scale(shape_of(old));
      dequantized_.emplace(old, *std::move(dequantized));
      return std::nullopt;
    }
    for (const Value operand : node.operands) {
      if (is_codes(operand) || dequantized_.contains(operand)) lost_at_[old] = old;
      if (!lost_at_[old]) lost_at_[old] = lost_at_[operand];
    }
    return std::nullopt;
  }

 private:
  bool is_codes(Value old) const {
    const SharedType& type = before_[old].type;
    return type && is_fp8(type->dtype);
  }
  const Lengths& shape_of(Value old) const { return before_.type_of(old).shape; }

  Scale as_scale(Value old) const {
    const Scale* spread = find(spread_, old);
    return spread != nullptr ? *spread : scale_of(rewriter_.graph(), rewriter_.moved(old));
  }

  /// What an operand of a multiplication or a division contributes to the result.
  Scale as_factor(Value scaling, int place) {
    const Node& node = before_[scaling];
    Scale factor = broadcast(as_scale(node.operands[place]), shape_of(scaling));
    const bool divides = place == 1 && node.as<Arithmetic>()->kind == Arithmetic::divide;
    return divides ? reciprocal(rewriter_, std::move(factor)) : factor;
  }

  /// Follows a tensor from a broadcast on, since it may be a scale that is repeated for each code.
  std::optional<Scale> follow_spread(Value old) {
    const Node& node = before_[old];
    if (node.as<Broadcast>() != nullptr)
      return broadcast(as_scale(node.operands[0]), shape_of(old));
    if (is_scaling(node)) {
      if (!spread_.contains(node.operands[0]) && !spread_.contains(node.operands[1])) return {};
      const Scale left = as_factor(old, 0);
      return multiplied(rewriter_, left, as_factor(old, 1));
    }
    const Scale* spread = node.operands.empty() ? nullptr : find(spread_, node.operands[0]);
    if (spread == nullptr) return std::nullopt;
    if (is_view(node.operation)) return viewed(rewriter_, *spread, node.operation, shape_of(old));
    if (node.as<Copy>() == nullptr && node.as<Cast>() == nullptr) return std::nullopt;
    Scale scale = *spread;
    if (scale.entries)
      scale.entries = rewriter_.as_dtype(*scale.entries, before_.type_of(old).dtype);
    return scale;
  }

  std::optional<Dequantized> follow_codes(Value old) {
    const Node& node = before_[old];
    if (node.operands.empty()) return std::nullopt;
    if (is_scaling(node)) return follow_scaling(old);
    const Value operand = node.operands[0];
    if (node.as<Cast>() != nullptr && is_codes(operand)) {
      return Dequantized{rewriter_.moved(operand), unit_scale(shape_of(old))};
    }
    const Dequantized* source = find(dequantized_, operand);
    if (source == nullptr) return std::nullopt;
    if (is_view(node.operation)) return viewed(rewriter_, *source, node.operation, shape_of(old));
    if (node.as<Copy>() == nullptr && node.as<Cast>() == nullptr) return std::nullopt;
    return *source;
  }

  std::optional<Dequantized> follow_scaling(Value old) {
    const Node& node = before_[old];
    const Lengths& shape = shape_of(old);
    // A scale may be stored in FP8 too. The codes are then the operand that isn't broadcast.
    const auto claim = [&](Value operand) {
      if (!dequantized_.contains(operand)) return 0;
      return as_scale(operand).counts == shape ? 2 : 1;
    };
    const bool commutes = node.as<Arithmetic>()->kind == Arithmetic::multiply;
    const int place = commutes && claim(node.operands[1]) > claim(node.operands[0]) ? 1 : 0;
    const Dequantized* source = find(dequantized_, node.operands[place]);
    if (source == nullptr) return std::nullopt;
    std::optional<Scale> scale =
        multiplied(rewriter_, broadcast(source->scale, shape), as_factor(old, 1 - place));
    if (!scale) return std::nullopt;
    const bool is_stretched = source->scale.shape != shape;
    return Dequantized{is_stretched ? rewriter_.broadcast(source->codes, shape) : source->codes,
                       *std::move(scale)};
  }

  std::optional<Value> visit_product(Value old) {
    const Value old_a = before_[old].operands[0];
    const Value old_b = before_[old].operands[1];
    const Dequantized* a = find(dequantized_, old_a);
    const Dequantized* b = find(dequantized_, old_b);
    if (a == nullptr || b == nullptr) {
      rewriter_.refuse(old, refusal_for(old_a, old_b));
      return std::nullopt;
    }
    std::string obstacle = find_obstacle(rewriter_.graph(), *a, *b);
    if (obstacle.empty()) return add_product(rewriter_, *a, *b, before_.type_of(old).dtype);
    rewriter_.refuse(old, {true, std::move(obstacle)});
    return std::nullopt;
  }

  /// Why a product is left alone, when one or both operands aren't dequantized FP8.
  Refusal refusal_for(Value a, Value b) const {
    const bool one_is_dequantized = dequantized_.contains(a) || dequantized_.contains(b);
    if (!one_is_dequantized && !lost_at_[a] && !lost_at_[b]) {
      return {false, "neither a nor b comes from FP8; quantize both, as graph.fake_quantize does"};
    }
    std::string reason;
    for (const auto& [name, operand] : {std::pair{"a", a}, std::pair{"b", b}}) {
      if (dequantized_.contains(operand)) continue;
      reason += (reason.empty() ? "" : ". Also, ") + std::string(name);
      if (const std::optional<Value> lost_at = lost_at_[operand]) {
        reason += " goes through " + describe(before_[*lost_at]) +
                  " after it leaves FP8, where only casts, views and scales can stand; "
                  "quantize after that step";
      } else {
        reason +=
            " doesn't come from FP8; quantize it, as graph.fake_quantize does, or "
            "graph.fake_quantize_gradient if it is a gradient";
      }
    }
    return {true, reason};
  }

  Rewriter& rewriter_;
  const Graph& before_;
  // Old values that are dequantized codes or broadcast scales, in terms of new values.
  std::unordered_map<Value, Dequantized> dequantized_;
  std::unordered_map<Value, Scale> spread_;
  /// For any other value that comes from FP8, the node that broke the chain of dequantization.
  std::vector<std::optional<Value>> lost_at_;
};

void move_views(Rewriter& rewriter) {
  ViewMover mover(rewriter);
  rewriter.apply([&](Value old) { return mover.visit(old); });
}

}  // namespace

constexpr GraphPass kMoveViews{
    .name = "move_views",
    .run = move_views,
    .needs = {Invariant::lowerable},
    .keeps = {Invariant::kernel_layouts},
};

}  // namespace octavo::graph
