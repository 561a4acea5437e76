#include "graph/rewriter.h"

#include <utility>

namespace octavo::graph {

Rewriter::Rewriter(const Graph& before, Graph& after)
    : Builder(after),
      before_(before),
      after_(after),
      moved_(before.size(), kDropped),
      successors_(before.size()) {}

void Rewriter::apply(const Rule& rule) {
  for (Value old = 0; old < before_.size(); ++old) visit(rule, old);
}

void Rewriter::apply(const Rule& rule, std::span<const Value> order) {
  for (const Value old : order) visit(rule, old);
}

void Rewriter::visit(const Rule& rule, Value old) {
  set_origin(before_[old].origin);
  const std::optional<Value> replacement = rule(old);
  set_origin(before_[old].origin);
  if (replacement) {
    diverge();
    changed_ = true;
  }
  moved_[old] = replacement ? *replacement : keep(old);
}

void Rewriter::diverge() {
  if (std::exchange(has_diverged_, true)) return;
  for (const Node& node : before_.nodes().first(shared_nodes_)) after_.add(node);
}

Value Rewriter::add(Operation operation, Operands operands, SharedType type) {
  diverge();
  return Builder::add(std::move(operation), std::move(operands), std::move(type));
}

Value Rewriter::keep(Value old) {
  if (!has_diverged_ && old == shared_nodes_) return shared_nodes_++;
  const Node& node = before_[old];
  const std::vector<Value> operands = moved_operands(old);
  if (is_view(node.operation) &&
      graph().type_of(operands[0]) != before_.type_of(node.operands[0])) {
    return view(node.operation, operands[0], before_.type_of(old).shape);
  }
  return add(node.operation, operands, node.type);
}

std::vector<Value> Rewriter::moved_operands(Value old) const {
  std::vector<Value> operands = before_[old].operands;
  for (Value& operand : operands) operand = moved_[operand];
  return operands;
}

Value Rewriter::as_shape(Value value, const Lengths& shape) {
  return graph().type_of(value).shape == shape ? value : reshape(value, Lengths(shape));
}

Value Rewriter::as_dtype(Value value, DType dtype) {
  return dtype_of(value) == dtype ? value : cast(value, dtype);
}

Value Rewriter::successor(Value old_product) const {
  return successors_[old_product].value_or(moved_[old_product]);
}

const Refusal* Rewriter::refusal(Value old_product) const {
  const auto place = refusals_.find(old_product);
  return place == refusals_.end() ? nullptr : &place->second;
}

}  // namespace octavo::graph
