// Moves the scales that follow a product onto its dequantized operands.
#include <unordered_map>
#include <utility>

#include "graph/dequantized.h"
#include "graph/passes/passes.h"
#include "graph/uses.h"

namespace octavo::graph {
namespace {

class ScaleFolder {
 public:
  explicit ScaleFolder(Rewriter& rewriter)
      : rewriter_(rewriter),
        before_(rewriter.before()),
        uses_(before_),
        is_clamped_(before_.size()) {
    for (const Node& node : before_.nodes()) {
      if (node.as<Clamp>() != nullptr) is_clamped_[node.operands[0]] = true;
    }
  }

  std::optional<Value> visit(Value old) {
    const Node& node = before_[old];
    if (node.as<Product>() != nullptr && before_[node.operands[0]].as<Dequantize>() != nullptr) {
      products_[old] = old;
    }
    const auto* arithmetic = node.as<Arithmetic>();
    if (arithmetic == nullptr || arithmetic->kind == Arithmetic::add) return std::nullopt;
    const bool divides = arithmetic->kind == Arithmetic::divide;
    if (const auto folded = fold(old, node.operands[0], node.operands[1], divides)) return folded;
    return divides ? std::nullopt : fold(old, node.operands[1], node.operands[0], false);
  }

 private:
  std::optional<Value> fold(Value old, Value scaled, Value factor, bool divides) {
    const auto known = products_.find(uses_.source(scaled));
    if (known == products_.end() || !uses_.is_sole(scaled)) return std::nullopt;
    const Type& type = before_.type_of(old);
    if (element_count(type.shape) != element_count(before_.type_of(scaled).shape)) return {};
    const Value old_product = known->second;
    const Node product = rewriter_.graph()[rewriter_.successor(old_product)];
    const Type product_type = rewriter_.type_of(rewriter_.successor(old_product));
    // This scaling starts a quantization. Folding would only make the kernel write a wider result.
    if (is_clamped_[old] && element_bytes(type.dtype) > element_bytes(product_type.dtype))
      return {};

    Dequantized a = read_dequantize(rewriter_.graph(), product.operands[0]);
    Dequantized b = read_dequantize(rewriter_.graph(), product.operands[1]);
    for (const Value part : split(factor)) {
      const Scale whole = broadcast(scale_of(rewriter_.graph(), rewriter_.moved(part)), type.shape);
      const std::optional<Scale> scale = viewed(rewriter_, whole, Reshape{}, product_type.shape);
      if (!scale) return std::nullopt;
      const Scale multiplier = divides ? reciprocal(rewriter_, *scale) : *scale;
      if (!absorb(a, Side::a, multiplier) && !absorb(b, Side::b, multiplier)) return std::nullopt;
    }
    rewriter_.set_origin(product.origin);
    rewriter_.set_successor(old_product, add_product(rewriter_, a, b, type.dtype));
    products_[old] = old_product;
    rewriter_.set_origin(before_[old].origin);
    return rewriter_.as_shape(rewriter_.successor(old_product), type.shape);
  }

  /// Splits a row scale times a column scale into the two, and looks through a broadcast.
  std::vector<Value> split(Value factor) const {
    const Node& node = before_[factor];
    if (node.as<Broadcast>() != nullptr) return node.operands;
    const auto* arithmetic = node.as<Arithmetic>();
    if (arithmetic == nullptr || arithmetic->kind != Arithmetic::multiply) return {factor};
    for (const Value operand : node.operands) {
      if (before_.type_of(operand).shape == before_.type_of(factor).shape) return {factor};
    }
    return node.operands;
  }

  /// Moves `multiplier`, which scales the result, into an operand's scale. That works only if it is
  /// constant along the other operand's free axis.
  bool absorb(Dequantized& operand, Side side, Scale multiplier) {
    const std::size_t others_axis = multiplier.runs.size() - (side == Side::a ? 1 : 2);
    if (multiplier.runs[others_axis] != 0) return false;
    multiplier.shape = operand.scale.shape;
    std::optional<Scale> scale = multiplied(rewriter_, operand.scale, multiplier);
    if (!scale || !granularity_of(*scale, side)) return false;
    operand.scale = *std::move(scale);
    return true;
  }

  Rewriter& rewriter_;
  const Graph& before_;
  Uses uses_;
  std::vector<bool> is_clamped_;
  /// Maps each old value that is now a product's result to that old product.
  std::unordered_map<Value, Value> products_;
};

void fold_scales(Rewriter& rewriter) {
  ScaleFolder folder(rewriter);
  rewriter.apply([&](Value old) { return folder.visit(old); });
}

}  // namespace

constexpr GraphPass kFoldScales{
    .name = "fold_scales",
    .run = fold_scales,
    .needs = {Invariant::no_dead_nodes},
    .keeps = {Invariant::lowerable},
};

}  // namespace octavo::graph
