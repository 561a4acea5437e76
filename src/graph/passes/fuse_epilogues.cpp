// Fuses into a scaled product the bias, the residual, the activation and the narrowing cast that
// follow it.
//
// A step is fused only if nothing else reads the result before it. So no value is lost, no product
// is computed twice, and neither a bias nor a residual can depend on the product.
#include <algorithm>
#include <unordered_map>
#include <utility>

#include "graph/passes/passes.h"
#include "graph/rewriter.h"
#include "graph/uses.h"

namespace octavo::graph {
namespace {

class EpilogueFuser {
 public:
  explicit EpilogueFuser(Rewriter& rewriter)
      : rewriter_(rewriter), before_(rewriter.before()), uses_(before_) {}

  std::optional<Value> visit(Value old) {
    const Node& node = before_[old];
    if (const auto* product = node.as<ScaledProduct>(); product && !product->has_out_scale) {
      products_[old] = old;
    }
    if (node.as<Cast>() != nullptr) return fuse_cast(old);
    if (const auto* activate = node.as<Activate>()) return fuse_activation(old, activate->kind);
    const auto* arithmetic = node.as<Arithmetic>();
    if (arithmetic == nullptr || arithmetic->kind != Arithmetic::add) return std::nullopt;
    // In a sum of two products, fuse into the later one, so that neither moves past the other.
    const auto [earlier, later] = std::minmax(node.operands[0], node.operands[1]);
    if (const std::optional<Value> fused = fuse_addition(old, later, earlier)) return fused;
    return fuse_addition(old, earlier, later);
  }

 private:
  /// A scaled product of the new graph, into which more may be fused.
  struct Call {
    Value old_product;
    ScaledProduct product;
    std::vector<Value> operands;
    Type type;
  };

  std::optional<Call> call_behind(Value old) const {
    const auto known = products_.find(uses_.source(old));
    if (known == products_.end()) return std::nullopt;
    const Value product = rewriter_.successor(known->second);
    const Node& node = rewriter_.graph()[product];
    return Call{known->second, std::get<ScaledProduct>(node.operation), node.operands,
                rewriter_.type_of(product)};
  }

  /// Emits `call` as the replacement of `old`.
  Value replace(Value old, const Call& call) {
    const Type& type = before_.type_of(old);
    rewriter_.set_origin(before_[call.old_product].origin);
    const Value fused = rewriter_.scaled_product(call.product, call.operands, type.dtype);
    rewriter_.set_successor(call.old_product, fused);
    products_[old] = call.old_product;
    rewriter_.set_origin(before_[old].origin);
    return rewriter_.as_shape(fused, type.shape);
  }

  std::optional<Value> fuse_cast(Value old) {
    std::optional<Call> call = call_behind(old);
    if (!call || uses_.count(old) != uses_.count(uses_.source(old)) ||
        element_bytes(before_.type_of(old).dtype) >= element_bytes(call->type.dtype)) {
      return std::nullopt;
    }
    return replace(old, *call);
  }

  std::optional<Value> fuse_activation(Value old, Activation kind) {
    const Value operand = before_[old].operands[0];
    std::optional<Call> call = call_behind(operand);
    if (!call || !uses_.is_sole(operand) || call->product.activation || kind == Activation::relu2) {
      return std::nullopt;
    }
    call->product.activation = kind;
    return replace(old, *call);
  }

  std::optional<Value> fuse_addition(Value old, Value result, Value addend) {
    std::optional<Call> call = call_behind(result);
    const Lengths& shape = before_.type_of(old).shape;
    if (!call || !uses_.is_sole(result) || call->product.activation ||
        element_count(shape) != element_count(call->type.shape)) {
      return std::nullopt;
    }
    if (before_[addend].as<Broadcast>() != nullptr) addend = before_[addend].operands[0];
    const Lengths& added = before_.type_of(addend).shape;
    const Length columns = call->type.shape.back();
    const bool is_row =
        element_count(added) == columns && (columns == 1 || added.back() == columns);

    if (is_row && !call->product.has_bias) {
      call->product.has_bias = true;
      call->operands.insert(call->operands.begin() + 4,
                            rewriter_.as_shape(rewriter_.moved(addend), {columns}));
    } else if (element_count(added) == element_count(shape) && !call->product.has_residual) {
      call->product.has_residual = true;
      call->operands.push_back(rewriter_.as_shape(rewriter_.moved(addend), call->type.shape));
    } else {
      return std::nullopt;
    }
    return replace(old, *call);
  }

  Rewriter& rewriter_;
  const Graph& before_;
  Uses uses_;
  /// Maps each old value that is now a product's result to that old product.
  std::unordered_map<Value, Value> products_;
};

void fuse_epilogues(Rewriter& rewriter) {
  EpilogueFuser fuser(rewriter);
  rewriter.apply([&](Value old) { return fuser.visit(old); });
}

}  // namespace

constexpr GraphPass kFuseEpilogues{
    .name = "fuse_epilogues",
    .run = fuse_epilogues,
    .needs = {Invariant::lowerable, Invariant::no_dead_nodes},
    .keeps = {Invariant::lowerable},
};

}  // namespace octavo::graph
