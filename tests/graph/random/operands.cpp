#include "graph/random/operands.h"

#include <algorithm>
#include <limits>

#include "numerics/formats.h"

namespace octavo::graph {
namespace {

/// Works from the shape that is wanted back to the inputs, a view or a scale at a time.
class OperandDraw {
 public:
  OperandDraw(Draws& draws, DType format) : draws_(draws), build_(draws.build()), format_(format) {}

  bool is_plain() const { return is_plain_; }

  Value real_values(const Lengths& shape, const Runs& runs) {
    const auto inner = [this](const Lengths& its_shape, const Runs& its_runs) {
      return real_values(its_shape, its_runs);
    };
    Value value = 0;
    if (draws_.chance(40)) {
      value = view(shape, runs, inner);
    } else if (draws_.chance(8)) {
      const Value narrower = real_values(shape, runs);
      value =
          draws_.chance(70) ? draws_.cast(narrower, draws_.wide_dtype()) : build_.copy(narrower);
    } else if (draws_.chance(12)) {
      const Runs first_runs = draws_.chance(50) ? runs : Runs(runs.size());
      const Value first = real_values(shape, first_runs);
      value = scaled(first, first_runs == runs && draws_.chance(70) ? Runs(runs.size()) : runs);
    } else {
      value = dequantized(shape, runs);
    }
    if (draws_.chance(4)) draws_.read_outside(value);
    return value;
  }

 private:
  static bool has_tiles(const Runs& runs) { return std::ranges::max(runs) > 1; }

  Value dequantized(const Lengths& shape, const Runs& runs) {
    if (!has_tiles(runs) && draws_.chance(30)) {
      const Value scale = draw_scale(draws_, shape, runs);
      const Value real = draws_.input(draws_.wide_dtype(), shape);
      return draw_real_values_of(draws_, draw_codes_of(draws_, real, format_, scale), scale);
    }
    const Value narrow = codes(shape);
    const Value wide = draws_.cast(narrow, draws_.wide_dtype());
    return std::ranges::max(runs) == 0 && draws_.chance(10) ? wide : scaled(wide, runs);
  }

  Value codes(const Lengths& shape) {
    if (draws_.chance(70)) return draws_.input(format_, shape);
    return view(shape, Runs(shape.size()),
                [this](const Lengths& its_shape, const Runs&) { return codes(its_shape); });
  }

  Value scaled(Value value, const Runs& runs) {
    const Lengths shape = build_.shape_of(value);
    const auto kind = draws_.chance(70) ? Arithmetic::multiply : Arithmetic::divide;
    if (!has_tiles(runs)) return draws_.arithmetic(kind, value, draw_scale(draws_, shape, runs));

    // Each axis with tiles is split in two: which tile, and where in it.
    Lengths entries;
    Lengths split_entries;
    Lengths split;
    Lengths padded = shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const int run = runs[axis];
      entries.push_back(run == 0 ? 1 : shape[axis].ceil_divided_by(run).value_or(0));
      split_entries.push_back(entries.back());
      split.push_back(run == 0 ? shape[axis] : entries.back());
      if (run <= 1) continue;
      split_entries.emplace_back(1);
      split.emplace_back(run);
      padded[axis] = entries.back() * run;
    }
    Value scale = draws_.chance(30) ? draws_.scale(split_entries)
                                    : build_.reshape(draws_.scale(entries), split_entries);
    if (padded == shape && draws_.chance(50)) {
      return build_.reshape(draws_.arithmetic(kind, build_.reshape(value, split), scale), shape);
    }
    scale = build_.reshape(build_.broadcast(scale, split), padded);
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      if (padded[axis] != shape[axis]) scale = build_.slice(scale, axis, 0, shape[axis]);
    }
    return draws_.arithmetic(kind, value, scale);
  }

  template <typename Inner>
  Value view(const Lengths& shape, const Runs& runs, const Inner& inner) {
    const int rank = static_cast<int>(shape.size());
    const int axis = draws_.between(0, rank - 1);
    Lengths its_shape = shape;
    Runs its_runs = runs;
    const int choice = draws_.between(0, 9);
    if (choice < 2 && slices_ < 2) {
      const auto [start, step] = lengthen(its_shape[axis], runs[axis]);
      return build_.slice(inner(its_shape, runs), axis, start, shape[axis], step);
    }
    if (choice == 2 && rank < 4) {
      split(its_shape, its_runs, axis);
      return build_.reshape(inner(its_shape, its_runs), shape);
    }
    if (choice == 3 && axis > 0 && merge(its_shape, its_runs, axis)) {
      return build_.reshape(inner(its_shape, its_runs), shape);
    }
    if (choice == 4 && runs[axis] == 0) {
      its_shape[axis] = 1;
      const int dropped = axis == 0 && rank > 1 && draws_.chance(50) ? 1 : 0;
      return build_.broadcast(inner({its_shape.begin() + dropped, its_shape.end()},
                                    {runs.begin() + dropped, runs.end()}),
                              shape);
    }
    const std::vector<int> axes = draws_.permutation(rank);
    for (int place = 0; place < rank; ++place) {
      its_shape[axes[place]] = shape[place];
      its_runs[axes[place]] = runs[place];
    }
    return build_.transpose(inner(its_shape, its_runs), axes);
  }

  void split(Lengths& shape, Runs& runs, int axis) {
    int outer = draws_.pick({2, 2, 4});
    if (!shape[axis].is_multiple_of(outer)) outer = 1;
    shape[axis] = shape[axis].divided_by(outer).value_or(0);
    shape.insert(shape.begin() + axis, outer);
    const int run = runs[axis];
    runs.insert(runs.begin() + axis, std::min(run, 1));
    if (run > 1 && !shape[axis + 1].is_multiple_of(run)) is_plain_ = false;
    if (draws_.chance(25)) {
      const int changed = axis + draws_.between(0, 1);
      runs[changed] = draws_.between(0, 3);
      is_plain_ = false;
    }
  }

  /// Of `axis` and the one before it.
  bool merge(Lengths& shape, Runs& runs, int axis) {
    const int outer = runs[axis - 1];
    const int inner = runs[axis];
    const std::int64_t length = shape[axis].number().value_or(0);
    if (inner == 0 && outer <= 4 && length > 0) {
      runs[axis] = outer * static_cast<int>(length);
    } else if (outer != 1 || inner == 0 || !shape[axis].is_multiple_of(inner)) {
      return false;
    }
    // One entry too many to a run makes it straddle the rows.
    if (runs[axis] > 1 && draws_.chance(10)) {
      ++runs[axis];
      is_plain_ = false;
    }
    shape[axis] = shape[axis - 1] * shape[axis];
    shape.erase(shape.begin() + axis - 1);
    runs.erase(runs.begin() + axis - 1);
    return true;
  }

  /// Makes room for a slice of the length that came, and returns its start and step.
  std::pair<Length, int> lengthen(Length& length, int run) {
    ++slices_;
    const std::optional<std::int64_t> number = length.number();
    int step = draws_.chance(run > 1 ? 10 : 30) ? 2 : 1;
    Length start = 0;
    if (number) {
      start = run > 1 ? draws_.pick({0, run, run, run / 2, 7}) : draws_.pick({0, 1, 3, 16});
      length = start.factor() + *number * step + draws_.between(0, 2);
    } else {
      if (step == 1 && draws_.chance(50)) start = length;
      length = 2 * length;
    }
    if (run > 1 && (step > 1 || !start.is_multiple_of(run))) is_plain_ = false;
    return {start, step};
  }

  Draws& draws_;
  Builder& build_;
  DType format_;
  bool is_plain_ = true;
  int slices_ = 0;  ///< few, since each makes the inputs larger
};

}  // namespace

Operand draw_operand(Draws& draws, const Lengths& shape, DType format, const Runs& runs) {
  OperandDraw draw(draws, format);
  const Value value = draw.real_values(shape, runs);
  return {value, format, runs, draw.is_plain()};
}

Value draw_codes_of(Draws& draws, Value real, DType format, Value scale) {
  const Value wide = draws.chance(60) ? draws.cast(real, DType::float32) : real;
  Value value = 0;
  if (draws.chance(50)) {
    value = draws.arithmetic(Arithmetic::divide, wide, scale);
  } else {
    const Value multiplier = draws.arithmetic(Arithmetic::divide, draws.build().constant(1), scale);
    value = draws.arithmetic(Arithmetic::multiply, wide, multiplier);
  }
  if (draws.chance(3)) draws.read_outside(value);

  const double largest = format == DType::e4m3 ? kLargest<E4M3> : kLargest<E5M2>;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (draws.chance(80)) {
    value = draws.elementwise(Clamp{-largest, largest}, {value});
  } else if (draws.chance(80)) {
    const auto bounds = draws.pick<Clamp>({{-1, 1},
                                           {0, largest},
                                           {-largest, kInfinity},
                                           {-kInfinity, largest},
                                           {-kLargest<E4M3>, kLargest<E4M3>},
                                           {-kLargest<E5M2>, kLargest<E5M2>}});
    value = draws.elementwise(bounds, {value});
  }
  if (draws.chance(3)) draws.read_outside(value);

  if (draws.chance(65)) {
    Value source = draws.chance(70) ? real : wide;
    if (draws.chance(5)) source = draws.input(DType::float32, draws.build().shape_of(real));
    value = draws.elementwise(MarkInfinities{}, {value, source});
  }
  const Value codes = draws.cast(value, format);
  if (draws.chance(15)) draws.read_outside(codes);
  return codes;
}

Value draw_real_values_of(Draws& draws, Value codes, Value scale) {
  const Value wide = draws.cast(codes, draws.wide_dtype());
  return draws.arithmetic(Arithmetic::multiply, wide, scale);
}

Value draw_scale(Draws& draws, const Lengths& shape, const Runs& runs) {
  Lengths entries;
  const bool keeps_rank = draws.chance(30);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (runs[axis] == 1) {
      entries.push_back(shape[axis]);
    } else if (keeps_rank || !entries.empty()) {
      entries.emplace_back(1);
    }
  }
  const Value scale = draws.scale(entries);
  return draws.chance(10) ? draws.build().broadcast(scale, shape) : scale;
}

}  // namespace octavo::graph
