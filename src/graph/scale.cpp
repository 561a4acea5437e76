#include "graph/scale.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace octavo::graph {
namespace {

int rank_of(const Scale& scale) { return static_cast<int>(scale.shape.size()); }

/// Sets one axis's run and count. Returns false if no `Length` can express the count.
bool set_run(Scale& scale, int axis, std::int64_t run) {
  const std::optional<Length> count = run == 0 ? 1 : scale.shape[axis].ceil_divided_by(run);
  if (!count) return false;
  scale.counts[axis] = *count;
  scale.runs[axis] = *count == 1 ? 0 : run;
  return true;
}

/// As `repeat_interleave`, and then cut to `count`.
Value repeat(Rewriter& rewriter, Value entries, int axis, std::int64_t times, const Length& count) {
  Lengths merged = rewriter.shape_of(entries);
  Lengths split = merged;
  split.insert(split.begin() + axis + 1, 1);
  entries = rewriter.reshape(entries, split);
  split[axis + 1] = times;
  merged[axis] = merged[axis] * times;
  entries = rewriter.reshape(rewriter.broadcast(entries, split), merged);
  return merged[axis] == count ? entries : rewriter.slice(entries, axis, 0, count);
}

Scale transposed(Rewriter& rewriter, const Scale& scale, const std::vector<int>& axes) {
  Scale result = scale;
  for (int axis = 0; axis < rank_of(scale); ++axis) {
    result.shape[axis] = scale.shape[axes[axis]];
    result.runs[axis] = scale.runs[axes[axis]];
    result.counts[axis] = scale.counts[axes[axis]];
  }
  const auto varying_axes = rank_of(scale) - std::ranges::count(scale.runs, 0);
  if (varying_axes > 1) result.entries = rewriter.transpose(entries_of(rewriter, scale), axes);
  return result;
}

std::optional<Scale> sliced(Rewriter& rewriter, Scale scale, const Slice& slice,
                            const Length& length) {
  const int axis = slice.axis;
  if (scale.runs[axis] == 0) {
    scale.shape[axis] = length;
    return scale;
  }
  // The slice must start where a run does.
  Runs runs = scale.runs;
  const std::int64_t run = slice.step == 1 ? std::gcd(runs[axis], slice.start.factor()) : 1;
  runs[axis] = run;
  std::optional<Scale> result = refined(rewriter, std::move(scale), runs);
  const std::optional<Length> start = slice.start.divided_by(run);
  if (!result || !start) return std::nullopt;
  const Value entries = entries_of(rewriter, *result);
  result->shape[axis] = length;
  if (!set_run(*result, axis, run)) return std::nullopt;
  result->entries = rewriter.slice(entries, axis, *start, result->counts[axis], slice.step);
  return result;
}

/// Neighbouring axes before and after a reshape that hold the same elements.
struct AxisGroup {
  std::vector<int> before;
  std::vector<int> after;
};

/// The smallest such groups, without the axes of length 1. Neither shape is empty.
std::vector<AxisGroup> group_axes(const Lengths& before, const Lengths& after) {
  std::vector<AxisGroup> groups;
  int next_before = 0;
  int next_after = 0;
  Length size_before = 1;
  Length size_after = 1;
  while (next_before < std::ssize(before) || next_after < std::ssize(after)) {
    const bool before_lags = next_after == std::ssize(after) ||
                             !size_before.divided_by(size_after) || size_before == size_after;
    const bool takes_before = next_before < std::ssize(before) && before_lags;
    const int axis = takes_before ? next_before++ : next_after++;
    const Length& length = (takes_before ? before : after)[axis];
    if (length == 1) continue;
    if (size_before == size_after) groups.emplace_back();
    (takes_before ? groups.back().before : groups.back().after).push_back(axis);
    Length& size = takes_before ? size_before : size_after;
    size = size * length;
  }
  return groups;
}

/// Returns the run of the axis that `axes` merge into. It shortens `runs` as far as that needs.
std::int64_t merge_runs(const Lengths& shape, const std::vector<int>& axes, Runs& runs) {
  auto last = axes.rbegin();
  Length inner = 1;
  for (; last != axes.rend() && runs[*last] == 0; ++last) inner = inner * shape[*last];
  if (last == axes.rend()) return 0;
  const std::optional<std::int64_t> inner_elements = inner.number();
  for (const int axis : axes) {
    if (axis < *last || !inner_elements) runs[axis] = 1;
  }
  // A shorter run may come only at the very end.
  if (*last != axes.front()) runs[*last] = std::gcd(runs[*last], shape[*last].factor());
  return runs[*last] * inner_elements.value_or(1);
}

/// Sets the `runs` of the axes that one axis splits into, if no run straddles their ends.
bool split_run(std::int64_t run, const Lengths& shape, const std::vector<int>& axes, Runs& runs) {
  for (auto axis = axes.rbegin(); *axis != axes.front(); ++axis) {
    const std::optional<std::int64_t> length = shape[*axis].number();
    if (length && run % *length == 0) {
      run /= *length;
    } else if (shape[*axis].is_multiple_of(run)) {
      runs[*axis] = std::exchange(run, 1);
    } else {
      return false;
    }
  }
  runs[axes.front()] = run;
  return true;
}

std::optional<Scale> reshaped(Rewriter& rewriter, const Scale& scale, const Lengths& shape) {
  Scale result = unit_scale(shape);
  if (element_count(shape) == 0) return result;
  Runs before = scale.runs;
  Runs after = result.runs;
  for (const AxisGroup& group : group_axes(scale.shape, shape)) {
    const std::int64_t run = merge_runs(scale.shape, group.before, before);
    if (run == 0 || split_run(run, shape, group.after, after)) continue;
    for (const int axis : group.before) before[axis] = 1;
    for (const int axis : group.after) after[axis] = 1;
  }
  const std::optional<Scale> source = refined(rewriter, scale, before);
  if (!source) return std::nullopt;
  for (int axis = 0; axis < rank_of(result); ++axis) {
    if (!set_run(result, axis, after[axis])) return std::nullopt;
  }
  if (element_count(result.counts) != element_count(source->counts)) return std::nullopt;
  result.entries = source->entries;
  return result;
}

}  // namespace

Scale unit_scale(const Lengths& shape) {
  return {std::nullopt, shape, Runs(shape.size(), 0), Lengths(shape.size(), 1)};
}

Scale scale_of(const Graph& graph, Value entries) {
  Scale scale = unit_scale(graph.type_of(entries).shape);
  scale.entries = entries;
  for (int axis = 0; axis < rank_of(scale); ++axis) set_run(scale, axis, 1);
  return scale;
}

Value entries_of(Rewriter& rewriter, const Scale& scale) {
  return rewriter.as_shape(scale.entries ? *scale.entries : rewriter.constant(1), scale.counts);
}

std::optional<Scale> refined(Rewriter& rewriter, Scale scale, const Runs& runs) {
  for (int axis = 0; axis < rank_of(scale); ++axis) {
    const std::int64_t run = scale.runs[axis];
    if (run == runs[axis]) continue;
    const Value entries = entries_of(rewriter, scale);
    if (!set_run(scale, axis, runs[axis])) return std::nullopt;
    scale.entries = run == 0
                        ? rewriter.broadcast(entries, scale.counts)
                        : repeat(rewriter, entries, axis, run / runs[axis], scale.counts[axis]);
  }
  return scale;
}

Scale broadcast(Scale scale, const Lengths& shape) {
  const std::size_t added = shape.size() - scale.shape.size();
  scale.runs.insert(scale.runs.begin(), added, 0);
  scale.counts.insert(scale.counts.begin(), added, 1);
  scale.shape = shape;
  return scale;
}

std::optional<Scale> viewed(Rewriter& rewriter, const Scale& scale, const Operation& view,
                            const Lengths& shape) {
  if (const auto* transpose = std::get_if<Transpose>(&view)) {
    return transposed(rewriter, scale, transpose->axes);
  }
  if (const auto* slice = std::get_if<Slice>(&view)) {
    return sliced(rewriter, scale, *slice, shape[slice->axis]);
  }
  if (std::holds_alternative<Broadcast>(view)) return broadcast(scale, shape);
  return reshaped(rewriter, scale, shape);
}

Scale reciprocal(Rewriter& rewriter, Scale scale) {
  if (scale.entries) {
    const Value divisor = rewriter.as_dtype(*scale.entries, DType::float32);
    scale.entries = rewriter.arithmetic(Arithmetic::divide, rewriter.constant(1), divisor);
  }
  return scale;
}

std::optional<Scale> multiplied(Rewriter& rewriter, const Scale& left, const Scale& right) {
  if (!left.entries) return right;
  if (!right.entries) return left;
  Scale result = unit_scale(left.shape);
  for (int axis = 0; axis < rank_of(left); ++axis) {
    if (!set_run(result, axis, std::gcd(left.runs[axis], right.runs[axis]))) return std::nullopt;
  }
  std::vector<Value> factors;
  for (const Scale* factor : {&left, &right}) {
    // Where one has a lone entry, the multiplication broadcasts it.
    Runs runs = factor->runs;
    for (int axis = 0; axis < rank_of(left); ++axis) {
      if (runs[axis] != 0) runs[axis] = result.runs[axis];
    }
    const std::optional<Scale> matched = refined(rewriter, *factor, runs);
    if (!matched) return std::nullopt;
    factors.push_back(rewriter.as_dtype(entries_of(rewriter, *matched), DType::float32));
  }
  result.entries = rewriter.arithmetic(Arithmetic::multiply, factors[0], factors[1]);
  return result;
}

}  // namespace octavo::graph
