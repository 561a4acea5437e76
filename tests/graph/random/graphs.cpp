#include "graph/random/graphs.h"

#include <algorithm>
#include <utility>

#include "graph/random/epilogues.h"

namespace octavo::graph {
namespace {

constexpr int kTile = kTileLength;

/// The runs of a matrix: along K, and along its other axis.
struct Scaling {
  int along_k;
  int across;
  bool operator==(const Scaling&) const = default;
};

enum class Side : std::uint8_t { a, b };

class GraphDraw {
 public:
  explicit GraphDraw(std::uint64_t seed)
      : draws_(drawn_.graph, seed),
        build_(draws_.build()),
        has_tiles_(draws_.chance(15)),
        is_symbolic_(draws_.chance(35)) {}

  RandomGraph run() && {
    drawn_.symbols = {has_tiles_ ? draws_.pick({1, 2}) : draws_.pick({1, 2, 3, 16, 17})};
    const int products = has_tiles_ ? draws_.pick({1, 1, 2}) : draws_.between(1, 4);
    std::vector<Value> unfinished;
    for (int left = products; left > 0; --left) {
      unfinished.push_back(add_product());
      if (left > 1 && draws_.chance(25)) continue;
      for (const int place : draws_.permutation(static_cast<int>(unfinished.size()))) {
        finish(unfinished[place]);
      }
      unfinished.clear();
    }
    return std::move(drawn_);
  }

 private:
  /// Tiles need long axes, which take long to interpret.
  Length length(int run) {
    if (run >= kTile / 2) return draws_.pick({128, 256, 256, 130, 200});
    return draws_.chance(2) ? draws_.pick({0, 1, 1}) : draws_.pick({2, 5, 16, 16, 16, 17, 32});
  }

  Length tokens(int run) {
    if (!is_symbolic_) return length(run);
    return Length::symbol(0) *
           (run >= kTile / 2 ? draws_.pick({128, 128, 100}) : draws_.pick({1, 1, 2}));
  }

  Scaling draw_scaling(Side side) {
    if (draws_.chance(5)) return draws_.pick<Scaling>({{1, 0}, {1, 1}});
    if (has_tiles_ && draws_.chance(12)) {
      return draws_.pick<Scaling>({{64, 1}, {64, 64}, {kTile, 1}, {kTile, 0}, {0, kTile}});
    }
    if (has_tiles_ && draws_.chance(70)) {
      return {kTile, side == Side::a && draws_.chance(70) ? 1 : kTile};
    }
    return {0, draws_.chance(20) ? draws_.between(2, 4) : draws_.between(0, 1)};
  }

  Operand new_operand(Side side, Lengths stack, const Length& k, const Length& across,
                      Scaling scaling) {
    Runs runs(stack.size(), draws_.chance(scaling.across == 0 ? 20 : 80) ? 1 : 0);
    stack.insert(stack.end(), {side == Side::a ? across : k, side == Side::a ? k : across});
    runs.insert(runs.end(), {scaling.across, scaling.along_k});
    if (side == Side::b) std::swap(runs[runs.size() - 2], runs.back());
    const DType format = draws_.chance(20) ? DType::e5m2 : DType::e4m3;
    return operands_.emplace_back(draw_operand(draws_, stack, format, runs));
  }

  /// One that exists, perhaps transposed, as in a chain of layers or in a backward pass.
  Operand shared_operand() {
    Operand operand = draws_.chance(60) ? operands_.back() : draws_.pick(operands_);
    if (draws_.chance(25)) operand.value = draws_.repeat(operand.value, draws_.between(1, 6));
    if (draws_.chance(30)) {
      operand.value = build_.transpose(operand.value);
      std::swap(operand.runs[operand.runs.size() - 2], operand.runs.back());
    }
    return operand;
  }

  Operand first_operand(Scaling of_b) {
    if (!operands_.empty() && draws_.chance(75)) return shared_operand();
    const Scaling scaling = draw_scaling(Side::a);
    const Lengths stack =
        draws_.chance(has_tiles_ ? 10 : 25) ? Lengths{draws_.pick({1, 2, 3})} : Lengths{};
    const int k_run = std::max(scaling.along_k, of_b.along_k);
    const bool sums_tokens = draws_.chance(25);
    const Length k = sums_tokens ? tokens(k_run) : length(k_run);
    const Length rows = sums_tokens ? length(scaling.across) : tokens(scaling.across);
    return new_operand(Side::a, stack, k, rows, scaling);
  }

  Operand second_operand(const Lengths& a, Scaling scaling) {
    for (int attempt = 0; attempt < 3 && draws_.chance(40); ++attempt) {
      const Operand operand = shared_operand();
      Lengths wanted = a;
      wanted[a.size() - 2] = a.back();
      wanted.back() = build_.shape_of(operand.value).back();
      if (build_.shape_of(operand.value) == wanted) return operand;
    }
    const Length columns = length(scaling.across);
    return new_operand(Side::b, {a.begin(), a.end() - 2}, a.back(), columns, scaling);
  }

  Fate fate_of(const Operand& a, const Operand& b) const {
    if (a.format == DType::e5m2 && b.format == DType::e5m2) return Fate::left_alone;
    const Lengths a_shape = build_.shape_of(a.value);
    const bool is_empty = element_count(a_shape) * element_count(build_.shape_of(b.value)) == 0;
    if (!a.is_plain || !b.is_plain || is_empty) return Fate::either;
    const std::size_t last = a_shape.size() - 1;
    const Scaling of_a{a.runs[last], a.runs[last - 1]};
    const Scaling of_b{b.runs[last - 1], b.runs[last]};
    if (of_a.along_k == 1 || of_b.along_k == 1) {
      return a_shape[last] == 1 ? Fate::either : Fate::left_alone;
    }
    const auto suits_both_sides = [](Scaling scaling) {
      return scaling.along_k == 0 || scaling == Scaling{kTile, kTile};
    };
    const bool suits =
        (suits_both_sides(of_a) || of_a == Scaling{kTile, 1}) && suits_both_sides(of_b);
    return suits ? Fate::rewritten : Fate::either;
  }

  Value add_product() {
    const Scaling of_b = draw_scaling(Side::b);
    Operand a = first_operand(of_b);
    Operand b = second_operand(build_.shape_of(a.value), of_b);
    Fate fate = fate_of(a, b);
    if (draws_.chance(4)) {
      Value& spoiled = draws_.chance(50) ? a.value : b.value;
      spoiled = spoil(spoiled);
      fate = Fate::left_alone;
    }
    const DType dtype = draws_.wide_dtype();
    for (Value* value : {&a.value, &b.value}) {
      if (build_.dtype_of(*value) != dtype) *value = draws_.cast(*value, dtype);
    }
    build_.set_origin(static_cast<int>(drawn_.fates.size()));
    const Value product = build_.product(a.value, b.value);
    build_.set_origin(kNoOrigin);
    drawn_.fates.push_back(fate);
    return product;
  }

  void finish(Value product) {
    const auto [result, operand] = draw_epilogue(draws_, product, results_);
    results_.insert(results_.end(), {result, product});
    if (operand) operands_.push_back(*operand);
    draws_.read_outside(operand ? operand->value : result);
  }

  /// Makes real values that are no longer codes times scales.
  Value spoil(Value value) {
    switch (draws_.between(0, 3)) {
      case 0: return draws_.read_outside(value);
      case 1: return draws_.arithmetic(Arithmetic::add, value, build_.constant(0.25));
      case 2: return draws_.arithmetic(Arithmetic::divide, build_.constant(2), value);
      default: return draws_.elementwise(Activate{Activation::silu}, {value});
    }
  }

  RandomGraph drawn_;
  Draws draws_;
  Builder& build_;
  bool has_tiles_;
  bool is_symbolic_;
  std::vector<Operand> operands_;
  std::vector<Value> results_;
};

}  // namespace

RandomGraph draw_graph(std::uint64_t seed) { return GraphDraw(seed).run(); }

}  // namespace octavo::graph
