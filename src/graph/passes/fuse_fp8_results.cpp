// Has a scaled product write FP8 codes, where only a quantization and an amax read its result.
//
// The quantization must match the kernel's: one scale, and a clamp at the format's largest value,
// without which a large value becomes NaN. The kernel is told whether a `MarkInfinities` keeps
// infinities from the clamp.
#include <algorithm>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "graph/passes/passes.h"
#include "graph/rewriter.h"
#include "graph/uses.h"
#include "numerics/formats.h"

namespace octavo::graph {
namespace {

/// A matched quantization. Its values belong to the old graph.
struct Quantization {
  Value cast = 0;
  std::optional<Value> factor;
  bool divides = false;
  bool marks_infinities = false;
};

class ResultFuser {
 public:
  explicit ResultFuser(Rewriter& rewriter)
      : rewriter_(rewriter),
        before_(rewriter.before()),
        uses_(before_),
        amax_counts_(before_.size()),
        follows_product_(before_.size()),
        first_outside_after_(before_.size(), before_.size()) {
    find_dependences();
    for (Value value = 0; value < before_.size(); ++value) {
      if (before_[value].as<Cast>() != nullptr && is_fp8(before_.type_of(value).dtype)) {
        match(value);
      }
    }
  }

  /// The order of visits: the old one, but each product, and what reads its amax, is delayed until
  /// after the product's output scale.
  std::vector<Value> order() const {
    // Sort keys: twice the value that a node follows, plus 1 if the node is delayed until after it.
    std::vector<int> turns(before_.size());
    for (Value value = 0; value < before_.size(); ++value) {
      turns[value] = own_turn(value);
      for (const Value operand : before_[value].operands) {
        turns[value] = std::max(turns[value], turns[operand]);
      }
    }
    std::vector<Value> order(before_.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](Value value) { return std::pair(turns[value], value); });
    return order;
  }

  std::optional<Value> visit(Value old) {
    const Node& node = before_[old];
    if (const auto found = quantizations_.find(old); found != quantizations_.end()) {
      add_fused_product(old, found->second);
    } else if (node.as<ProductAmax>() != nullptr && quantizations_.contains(node.operands[0])) {
      return rewriter_.product_amax(rewriter_.successor(node.operands[0]));
    } else if (const auto cast = products_of_casts_.find(old); cast != products_of_casts_.end()) {
      return rewriter_.as_shape(rewriter_.successor(cast->second), before_.type_of(old).shape);
    }
    return std::nullopt;
  }

 private:
  void find_dependences() {
    for (Value value = 0; value < before_.size(); ++value) {
      const Node& node = before_[value];
      if (node.as<ProductAmax>() != nullptr) ++amax_counts_[node.operands[0]];
      follows_product_[value] =
          node.as<ScaledProduct>() != nullptr ||
          (node.as<Outside>() == nullptr &&
           std::ranges::any_of(node.operands, [&](Value from) { return follows_product_[from]; }));
    }
    for (Value value = before_.size() - 1; value >= 0; --value) {
      if (before_[value].as<Outside>() != nullptr) first_outside_after_[value] = value;
      for (const Value operand : before_[value].operands) {
        first_outside_after_[operand] =
            std::min(first_outside_after_[operand], first_outside_after_[value]);
      }
    }
  }

  /// Matches a quantization, backwards from its cast to FP8. The `MarkInfinities` may stand
  /// anywhere, but the scaling must come before the clamp.
  void match(Value cast) {
    Quantization quantization{.cast = cast, .factor = {}};
    const Clamp* clamp = nullptr;
    std::optional<Value> marked;
    Value step = uses_.source(before_[cast].operands[0]);
    while (before_[step].as<ScaledProduct>() == nullptr) {
      const Node& node = before_[step];
      if (uses_.count(step) != 1) return;
      std::optional<Value> next;
      if (node.as<MarkInfinities>() != nullptr && !marked) {
        marked = uses_.source(node.operands[1]);
        next = node.operands[0];
      } else if (clamp == nullptr) {
        clamp = node.as<Clamp>();
        if (clamp != nullptr) next = node.operands[0];
      } else if (!quantization.factor) {
        next = match_scaling(node, quantization);
      }
      if (!next) return;
      step = uses_.source(*next);
    }
    quantization.marks_infinities = marked.has_value();
    const int readers = 1 + quantization.marks_infinities + amax_counts_[step];
    if (marked.value_or(step) != step || uses_.count(step) != readers || clamp == nullptr) return;
    const double largest =
        before_.type_of(cast).dtype == DType::e4m3 ? kLargest<E4M3> : kLargest<E5M2>;
    // Both bounds are needed even after a ReLU, since a scale may be negative.
    if (*clamp != Clamp{-largest, largest} || !can_come_first(quantization.factor, step)) return;
    quantizations_.emplace(step, quantization);
    products_of_casts_.emplace(cast, step);
  }

  /// If `node` scales a tensor by one number, records that number and returns the tensor.
  std::optional<Value> match_scaling(const Node& node, Quantization& quantization) const {
    const auto* arithmetic = node.as<Arithmetic>();
    if (arithmetic == nullptr || arithmetic->kind == Arithmetic::add) return std::nullopt;
    const auto is_number = [&](Value value) {
      return element_count(before_.type_of(value).shape) == 1;
    };
    Value scaled = node.operands[0];
    Value factor = node.operands[1];
    quantization.divides = arithmetic->kind == Arithmetic::divide;
    if (!quantization.divides && !is_number(factor)) std::swap(scaled, factor);
    if (!is_number(factor)) return std::nullopt;
    // The kernel takes the same reciprocal, and so gives the same codes.
    if (!quantization.divides && is_reciprocal(factor)) {
      factor = before_[factor].operands[1];
      quantization.divides = true;
    }
    quantization.factor = factor;
    return scaled;
  }

  bool is_reciprocal(Value value) const {
    const auto* arithmetic = before_[value].as<Arithmetic>();
    if (arithmetic == nullptr || arithmetic->kind != Arithmetic::divide) return false;
    const auto* dividend = before_[before_[value].operands[0]].as<Constant>();
    return dividend != nullptr && dividend->value == 1;
  }

  /// Whether the scale can be computed before the product, which can be delayed only until an
  /// `Outside` needs it. A scale that follows a product directly is refused: it might depend on
  /// this one's amax, or be delayed itself.
  bool can_come_first(std::optional<Value> scale, Value product) const {
    if (!scale || before_[*scale].as<Constant>() != nullptr) return true;
    return !follows_product_[*scale] && *scale < first_outside_after_[product];
  }

  int own_turn(Value value) const {
    const auto found = quantizations_.find(value);
    if (found == quantizations_.end()) return 2 * value;
    const std::optional<Value> scale = found->second.factor;
    if (!scale || before_[*scale].as<Constant>() != nullptr) return 2 * value;
    return std::max(2 * value, 2 * *scale + 1);
  }

  void add_fused_product(Value old, const Quantization& quantization) {
    Value scale = add_number(quantization.factor);
    if (!quantization.divides) {
      scale = rewriter_.arithmetic(Arithmetic::divide, rewriter_.constant(1), scale);
    }
    auto product = std::get<ScaledProduct>(before_[old].operation);
    product.has_out_scale = true;
    product.saturates_infinities = !quantization.marks_infinities;
    std::vector<Value> operands = rewriter_.moved_operands(old);
    operands.push_back(scale);
    const DType dtype = before_.type_of(quantization.cast).dtype;
    rewriter_.set_successor(old, rewriter_.scaled_product(product, operands, dtype));
  }

  /// Adds a scalar as float32 of rank 0. A constant is added anew, since it may be unvisited.
  Value add_number(std::optional<Value> old) {
    if (!old) return rewriter_.constant(1);
    const auto* constant = before_[*old].as<Constant>();
    const Value number = constant != nullptr
                             ? rewriter_.constant(constant->value, before_.type_of(*old).dtype)
                             : rewriter_.moved(*old);
    return rewriter_.as_shape(rewriter_.as_dtype(number, DType::float32), {});
  }

  Rewriter& rewriter_;
  const Graph& before_;
  Uses uses_;
  std::vector<int> amax_counts_;
  /// Whether a path with no `Outside` on it leads here from a scaled product.
  std::vector<bool> follows_product_;
  /// The first `Outside` that depends on a value.
  std::vector<Value> first_outside_after_;
  std::unordered_map<Value, Quantization> quantizations_;  ///< by product
  std::unordered_map<Value, Value> products_of_casts_;
};

void fuse_fp8_results(Rewriter& rewriter) {
  ResultFuser fuser(rewriter);
  rewriter.apply([&](Value old) { return fuser.visit(old); }, fuser.order());
}

}  // namespace

constexpr GraphPass kFuseFp8Results{
    .name = "fuse_fp8_results",
    .run = fuse_fp8_results,
    .needs = {Invariant::lowerable, Invariant::no_dead_nodes},
    .keeps = {Invariant::lowerable},
};

}  // namespace octavo::graph
