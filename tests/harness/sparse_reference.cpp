#include "harness/sparse_reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <tuple>

namespace octavo::test::reference {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

float rank_of(const Array& x, Index index, Keep keep) {
  if (index.column >= x.shape.columns) return -kInfinity;
  const float value = x.value(index);
  if (!std::isfinite(value)) return kInfinity;
  return keep == Keep::magnitude ? std::abs(value) : value;
}

Index place_of(Index kept, const Nibbles& nibbles) {
  const std::int64_t group = kept.column / 2;
  const int nibble = nibbles[{kept.batch, kept.row, group}];
  return {kept.batch, kept.row, 4 * group + (kept.column % 2 == 0 ? nibble % 4 : nibble / 4)};
}

}  // namespace

Nibbles largest_two(const Array& x, Keep keep) {
  Nibbles nibbles({x.shape.batches, x.shape.rows, (x.shape.columns + 255) / 256 * 64});
  for_each_index(nibbles.shape, [&](Index group) {
    std::array<std::tuple<float, int>, 4> order;
    for (int i = 0; i < 4; ++i) {
      order[i] = {-rank_of(x, {group.batch, group.row, 4 * group.column + i}, keep), i};
    }
    std::ranges::sort(order);
    const auto [first, second] = std::minmax(std::get<int>(order[0]), std::get<int>(order[1]));
    nibbles[group] = first + 4 * second;
  });
  return nibbles;
}

Nibbles other_two(Nibbles nibbles) {
  for (std::uint8_t& nibble : nibbles.elements) {
    const auto is_kept = [&](int place) { return place == nibble % 4 || place == nibble / 4; };
    int first = 0;
    int second = 3;
    while (is_kept(first)) ++first;
    while (is_kept(second)) --second;
    nibble = first + 4 * second;
  }
  return nibbles;
}

Array packed(const Array& x, const Nibbles& nibbles) {
  Array kept(x.dtype, {x.shape.batches, x.shape.rows, (x.shape.columns + 3) / 4 * 2});
  for_each_index(kept.shape, [&](Index index) {
    const Index place = place_of(index, nibbles);
    if (place.column < x.shape.columns) kept[index] = x[place];
  });
  return kept;
}

Array unpacked(const Array& kept, const Nibbles& nibbles, Shape shape) {
  Array x(kept.dtype, shape);
  for_each_index(kept.shape, [&](Index index) {
    const Index place = place_of(index, nibbles);
    if (place.column < shape.columns) x[place] = kept[index];
  });
  return x;
}

Array rectified(Array x) {
  for_each_index(x.shape, [&](Index index) {
    if (x.value(index) <= 0) x[index] = 0;
  });
  return x;
}

Array squared(const Array& x) {
  return Array::generate(DType::float32, x.shape,
                         [&](Index index) { return x.value(index) * x.value(index); });
}

Array pruning_counts(const Array& x, Array before) {
  const Array positive = rectified(x);
  int in_group = 0;
  for_each_index(x.shape, [&](Index index) {
    const auto count = [&](int which) {
      const Index entry{index.batch, index.row, which};
      before.set(entry, before.value(entry) + 1);
    };
    if (index.column % 4 == 0) in_group = 0;
    if (positive[index] == 0) return;
    count(0);
    if (++in_group > 2) count(1);
  });
  return before;
}

Array in_token_order(const Array& x) {
  const std::int64_t quarter = (x.shape.rows + 3) / 4;
  Array ordered(x.dtype, {1, (x.shape.rows + 255) / 256 * 256, x.shape.columns});
  for_each_index(x.shape, [&](Index index) {
    ordered[{0, index.row % quarter * 4 + index.row / quarter, index.column}] = x[index];
  });
  return ordered;
}

}  // namespace octavo::test::reference
