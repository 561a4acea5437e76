// Turns each product of two `Dequantize` nodes into a `ScaledProduct`, whatever its layouts.
#include <stdexcept>
#include <utility>

#include "graph/dequantized.h"
#include "graph/passes/passes.h"

namespace octavo::graph {
namespace {

/// `move_views` and `fold_scales` leave only operands that the kernel takes.
template <typename Result>
Result promised(std::optional<Result> result) {
  if (!result) throw std::logic_error("form_products got an operand that the kernel can't take");
  return *std::move(result);
}

/// Undoes a broadcast of b over the stack. The kernel can share one b, so it needn't be copied.
Dequantized without_repeats(Rewriter& rewriter, const Dequantized& b) {
  const Type type = rewriter.type_of(b.codes);
  if (type.rank() != 3 || type.shape[0] == 0 || type.strides[0] != 0 || b.scale.runs[0] != 0) {
    return b;
  }
  const Lengths matrix{type.shape[1], type.shape[2]};
  const Dequantized first = promised(viewed(rewriter, b, Slice{}, {1, matrix[0], matrix[1]}));
  return promised(viewed(rewriter, first, Reshape{}, matrix));
}

/// Adds the scale in the shape and dtype that `Quantized` wants.
Value add_scale(Rewriter& rewriter, Scale scale, Granularity granularity) {
  using enum Granularity;
  const Value entries = scale.entries ? *scale.entries : rewriter.constant(1);
  scale.entries = rewriter.as_dtype(entries, DType::float32);
  if (granularity == tensor) return rewriter.as_shape(*scale.entries, {});
  Runs runs(scale.runs.size(), 1);
  std::int64_t& rows = runs[runs.size() - 2];
  std::int64_t& columns = runs.back();
  if (granularity == row) columns = 0;
  if (granularity == column) rows = 0;
  if (granularity == block) rows = kTileLength;
  if (granularity == block || granularity == row_tile) columns = kTileLength;
  return entries_of(rewriter, promised(refined(rewriter, std::move(scale), runs)));
}

void form_products(Rewriter& rewriter) {
  const Graph& before = rewriter.before();
  const auto read = [&](Value old) {
    Dequantized operand = read_dequantize(before, old);
    operand.codes = rewriter.moved(operand.codes);
    if (operand.scale.entries) operand.scale.entries = rewriter.moved(*operand.scale.entries);
    return operand;
  };
  rewriter.apply([&](Value old) -> std::optional<Value> {
    const Node& node = before[old];
    if (node.as<Dequantize>() != nullptr) return Rewriter::kDropped;
    if (node.as<Product>() == nullptr || before[node.operands[0]].as<Dequantize>() == nullptr) {
      return std::nullopt;
    }
    const Dequantized a = read(node.operands[0]);
    const Dequantized b = without_repeats(rewriter, read(node.operands[1]));
    ScaledProduct product;
    product.a_granularity = promised(granularity_of(a.scale, Side::a));
    product.b_granularity = promised(granularity_of(b.scale, Side::b));
    return rewriter.scaled_product(product,
                                   {a.codes, add_scale(rewriter, a.scale, product.a_granularity),
                                    b.codes, add_scale(rewriter, b.scale, product.b_granularity)},
                                   before.type_of(old).dtype);
  });
}

}  // namespace

constexpr GraphPass kFormProducts{
    .name = "form_products",
    .run = form_products,
    .needs = {Invariant::no_dead_nodes},
    .restores = {Invariant::lowerable},
};

}  // namespace octavo::graph
