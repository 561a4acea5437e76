#include "graph/random/epilogues.h"

#include <limits>

namespace octavo::graph {
namespace {

class EpilogueDraw {
 public:
  EpilogueDraw(Draws& draws, Value product, const std::vector<Value>& earlier)
      : draws_(draws), build_(draws.build()), value_(product), earlier_(earlier) {}

  Epilogue run() {
    using Step = void (EpilogueDraw::*)();
    const std::vector<Step> steps{&EpilogueDraw::add_bias, &EpilogueDraw::add_residual,
                                  &EpilogueDraw::activate, &EpilogueDraw::find_amax};
    // A delayed scale is known before anything reads the amax.
    if (draws_.chance(50)) delayed_scale_ = draws_.scale({});
    if (draws_.chance(12)) scale();
    const bool is_shuffled = draws_.chance(15);
    for (int index = 0; index < std::ssize(steps); ++index) {
      if (draws_.chance(15)) disturb();
      if (draws_.chance(40)) (this->*(is_shuffled ? draws_.pick(steps) : steps[index]))();
    }
    if (draws_.chance(15)) disturb();
    if (draws_.chance(45)) return {value_, quantize()};
    return {value_, std::nullopt};
  }

 private:
  Lengths shape() const { return build_.shape_of(value_); }

  Runs runs_along(int axis_from_end) const {
    Runs runs(shape().size());
    if (axis_from_end > 0) runs[runs.size() - axis_from_end] = 1;
    return runs;
  }

  void scale() {
    const Runs runs = runs_along(draws_.pick({0, 0, 1, 2}));
    const auto kind = draws_.chance(70) ? Arithmetic::multiply : Arithmetic::divide;
    Value factor = draw_scale(draws_, shape(), runs);
    if (draws_.chance(20)) {
      const Value of_columns = draw_scale(draws_, shape(), runs_along(1));
      factor = draws_.arithmetic(Arithmetic::multiply, factor, of_columns);
    }
    value_ = draws_.arithmetic(kind, value_, factor);
  }

  /// What comes between the steps in real programs.
  void disturb() {
    Lengths other = shape();
    switch (draws_.between(0, 11)) {
      case 0:
      case 1: draws_.read_outside(value_); return;
      case 2: value_ = build_.transpose(value_); return;
      case 3: value_ = build_.copy(value_); return;
      case 4: scale(); return;
      case 5:
        if (other.back() != 0)
          value_ = build_.slice(value_, static_cast<int>(other.size()) - 1, 0, 1);
        return;
      case 6:
        std::swap(other.front(), other.back());
        value_ = build_.reshape(value_, other);
        return;
      case 7:
      case 8:
        if (other.size() == 2) {
          const int sequences = other[0].is_multiple_of(2) ? 2 : 1;
          other = {sequences, other[0].divided_by(sequences).value_or(0), other[1]};
        } else {
          other = {other[0] * other[1], other[2]};
        }
        value_ = build_.reshape(value_, other);
        return;
      default: value_ = draws_.cast(value_, draws_.wide_dtype());
    }
  }

  void add(Value addend) { value_ = draws_.arithmetic(Arithmetic::add, value_, addend); }

  void add_bias() {
    const Lengths whole = shape();
    const Length& rows = whole[whole.size() - 2];
    const Length& columns = whole.back();
    std::vector<Lengths> shapes{{columns}, {columns}, {1, columns}};
    if (draws_.chance(20)) {
      shapes = {{}, {1}, {rows, 1}, {whole.size() == 3 ? whole[0] : 2, 1, columns}};
    }
    const DType dtype = draws_.wide_dtype();
    const Lengths its_shape = draws_.pick(shapes);
    const Value bias = draws_.input(dtype, its_shape);
    add(its_shape.size() < 3 && draws_.chance(15) ? build_.broadcast(bias, whole) : bias);
  }

  void add_residual() {
    for (const Value other : earlier_) {
      if (build_.shape_of(other) == shape() && draws_.chance(60)) return add(other);
    }
    // To fuse any but the last of these would make the product wait for itself.
    switch (draws_.between(0, 19)) {
      case 0: return add(value_);
      case 1: return add(draws_.read_outside(value_));
      case 2: return add(draws_.elementwise(Abs{}, {value_}));
      case 3: return add(build_.broadcast(amax(), shape()));
      default: return add(draws_.input(draws_.wide_dtype(), shape()));
    }
  }

  void activate() {
    using enum Activation;
    const Activation kind =
        draws_.pick({relu, relu, gelu, gelu, gelu_tanh, gelu_tanh, silu, silu, relu2});
    value_ = draws_.elementwise(Activate{kind}, {value_});
  }

  Value amax() {
    // PyTorch refuses the largest of no elements.
    if (element_count(shape()) == 0) return build_.constant(1);
    const Value wide = draws_.chance(30) ? draws_.cast(value_, DType::float32) : value_;
    return build_.max(draws_.chance(90) ? draws_.elementwise(Abs{}, {wide}) : wide);
  }

  void find_amax() { draws_.read_outside(draws_.chance(20) ? current_scale() : amax()); }

  /// It depends on the product, which thus can't take it.
  Value current_scale() {
    const Value floored = build_.clamp(amax(), 1e-3, std::numeric_limits<double>::infinity());
    const Value scale = draws_.arithmetic(Arithmetic::divide, floored, build_.constant(448));
    return draws_.offer_scale(draws_.chance(30) ? draws_.read_outside(scale) : scale);
  }

  Operand quantize() {
    const DType format = draws_.chance(70) ? DType::e4m3 : DType::e5m2;
    const std::optional<Value> known = draws_.chance(12) ? current_scale() : delayed_scale_;
    const Runs runs = runs_along(known || draws_.chance(70) ? 0 : 2);
    const Value scale = known ? *known : draw_scale(draws_, shape(), runs);
    const Value codes = draw_codes_of(draws_, value_, format, scale);
    return {draw_real_values_of(draws_, codes, scale), format, runs};
  }

  Draws& draws_;
  Builder& build_;
  Value value_;
  const std::vector<Value>& earlier_;
  std::optional<Value> delayed_scale_;
};

}  // namespace

Epilogue draw_epilogue(Draws& draws, Value product, const std::vector<Value>& earlier) {
  return EpilogueDraw(draws, product, earlier).run();
}

}  // namespace octavo::graph
