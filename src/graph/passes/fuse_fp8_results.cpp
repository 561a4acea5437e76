// Has a scaled product write FP8 codes, where nothing but a quantizing and an amax read its result.
//
// The quantizing must be the kernel's: one scale, and a clamp at the format's largest value,
// without which a large value becomes NaN. The kernel is told whether a mark keeps infinities from
// the clamp.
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

/// All of the old graph.
struct Quantizing {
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

  /// The old order, but each product and what reads its amax wait for the product's new scale.
  std::vector<Value> order() const {
    // Twice the value after which a node comes, and 1 more if it waits for that.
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
    if (const auto found = quantizings_.find(old); found != quantizings_.end()) {
      add_fused_product(old, found->second);
    } else if (node.as<ProductAmax>() != nullptr && quantizings_.contains(node.operands[0])) {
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

  /// Walks back from a cast to FP8. The mark may stand anywhere, and the scale before the clamp.
  void match(Value cast) {
    Quantizing quantizing{.cast = cast, .factor = {}};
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
      } else if (!quantizing.factor) {
        next = match_scaling(node, quantizing);
      }
      if (!next) return;
      step = uses_.source(*next);
    }
    quantizing.marks_infinities = marked.has_value();
    const int readers = 1 + quantizing.marks_infinities + amax_counts_[step];
    if (marked.value_or(step) != step || uses_.count(step) != readers || clamp == nullptr) return;
    const double largest =
        before_.type_of(cast).dtype == DType::e4m3 ? kLargest<E4M3> : kLargest<E5M2>;
    // Even after a ReLU, since a scale may be negative.
    if (*clamp != Clamp{-largest, largest} || !can_come_first(quantizing.factor, step)) return;
    quantizings_.emplace(step, quantizing);
    products_of_casts_.emplace(cast, step);
  }

  /// Gives what `node` scales by one number.
  std::optional<Value> match_scaling(const Node& node, Quantizing& quantizing) const {
    const auto* arithmetic = node.as<Arithmetic>();
    if (arithmetic == nullptr || arithmetic->kind == Arithmetic::add) return std::nullopt;
    const auto is_number = [&](Value value) {
      return element_count(before_.type_of(value).shape) == 1;
    };
    Value scaled = node.operands[0];
    Value factor = node.operands[1];
    quantizing.divides = arithmetic->kind == Arithmetic::divide;
    if (!quantizing.divides && !is_number(factor)) std::swap(scaled, factor);
    if (!is_number(factor)) return std::nullopt;
    // The kernel takes the same reciprocal, and so gives the same codes.
    if (!quantizing.divides && is_reciprocal(factor)) {
      factor = before_[factor].operands[1];
      quantizing.divides = true;
    }
    quantizing.factor = factor;
    return scaled;
  }

  bool is_reciprocal(Value value) const {
    const auto* arithmetic = before_[value].as<Arithmetic>();
    if (arithmetic == nullptr || arithmetic->kind != Arithmetic::divide) return false;
    const auto* dividend = before_[before_[value].operands[0]].as<Constant>();
    return dividend != nullptr && dividend->value == 1;
  }

  /// A product can wait for a scale until the first `Outside` needs it. A scale that follows a
  /// product directly might depend on this one's amax, or wait in turn.
  bool can_come_first(std::optional<Value> scale, Value product) const {
    if (!scale || before_[*scale].as<Constant>() != nullptr) return true;
    return !follows_product_[*scale] && *scale < first_outside_after_[product];
  }

  int own_turn(Value value) const {
    const auto found = quantizings_.find(value);
    if (found == quantizings_.end()) return 2 * value;
    const std::optional<Value> scale = found->second.factor;
    if (!scale || before_[*scale].as<Constant>() != nullptr) return 2 * value;
    return std::max(2 * value, 2 * *scale + 1);
  }

  void add_fused_product(Value old, const Quantizing& quantizing) {
    Value scale = add_number(quantizing.factor);
    if (!quantizing.divides) {
      scale = rewriter_.arithmetic(Arithmetic::divide, rewriter_.constant(1), scale);
    }
    auto product = std::get<ScaledProduct>(before_[old].operation);
    product.has_out_scale = true;
    product.saturates_infinities = !quantizing.marks_infinities;
    std::vector<Value> operands = rewriter_.moved_operands(old);
    operands.push_back(scale);
    const DType dtype = before_.type_of(quantizing.cast).dtype;
    rewriter_.set_successor(old, rewriter_.scaled_product(product, operands, dtype));
  }

  /// In float32 and of rank 0. A constant is added anew, since its turn may not have come.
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
  std::unordered_map<Value, Quantizing> quantizings_;  ///< by product
  std::unordered_map<Value, Value> products_of_casts_;
};

void fuse_fp8_results(Rewriter& rewriter) {
  ResultFuser fuser(rewriter);
  rewriter.apply([&](Value old) { return fuser.visit(old); }, fuser.order());
}

}  // namespace

constexpr Pass kFuseFp8Results{
    .name = "fuse_fp8_results",
    .run = fuse_fp8_results,
    .needs = {Invariant::lowerable, Invariant::no_dead_nodes},
    .keeps = {Invariant::lowerable},
};

}  // namespace octavo::graph
