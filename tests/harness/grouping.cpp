#include "harness/grouping.h"

#include <algorithm>

namespace octavo::test {
namespace {

static_assert(sizeof(Group) == Grouping::kFields * sizeof(int));

void append(std::vector<std::int64_t>& table, const Group& group) {
  table.insert(table.end(), {group.index, group.first_tile, group.begin, group.end});
}

}  // namespace

Grouping::Grouping(const std::vector<int>& sizes, int rest) {
  const auto add_group = [&](int size) {
    const auto index = static_cast<int>(groups_.size());
    const auto begin = static_cast<int>(group_of_.size());
    group_of_.insert(group_of_.end(), size, index);
    return groups_.emplace_back(Group{index, tiles(), begin, begin + size});
  };
  for (const int size : sizes) {
    const Group group = add_group(size);
    for (int row = group.begin; row < group.end; ++row) row_at_.push_back(row);
    while (row_at_.size() % kTileLength != 0) row_at_.push_back(kPadding);
  }
  add_group(rest);
  row_at_.resize(Groups::max_tiles(rows(), count()) * kTileLength, kUnused);
}

std::vector<Grouping> Grouping::extremes() {
  return {Grouping({256}), Grouping({0, 0}, 131), Grouping({0, 127, 5, 0}), Grouping({1})};
}

std::vector<std::int64_t> Grouping::by_index() const {
  std::vector<std::int64_t> table;
  for (const Group& group : groups_) append(table, group);
  return table;
}

std::vector<std::int64_t> Grouping::by_tile() const {
  std::vector<std::int64_t> table;
  for (int place = 0; place < padded_rows(); place += kTileLength) {
    append(table, group(row_at(place) == kUnused ? count() : group_of(row_at(place))));
  }
  return table;
}

Array Grouping::pad(const Array& x) const {
  Array padded(x.dtype, {1, std::int64_t{used_tiles()} * kTileLength, x.shape.columns});
  for (int place = 0; place < padded.shape.rows; ++place) {
    if (row_at(place) == kPadding) continue;
    std::copy_n(&x[{0, row_at(place), 0}], x.shape.columns, &padded[{0, place, 0}]);
  }
  return padded;
}

Array Grouping::spoil_rest(Array x) const {
  std::fill(x.elements.begin() + x.position({0, groups_.back().begin, 0}), x.elements.end(),
            poison_bits(x.dtype));
  return x;
}

std::ostream& operator<<(std::ostream& stream, const Grouping& grouping) {
  constexpr int kShownGroups = 12;
  stream << "\n  " << grouping.count() << " groups of " << grouping.rows() << " rows:";
  for (const Group& group : grouping.groups_) {
    const bool is_rest = group.index == grouping.count();
    if (group.index >= kShownGroups && !is_rest) continue;
    stream << "\n    " << (is_rest ? "the rest" : "group " + std::to_string(group.index)) << ": "
           << group.end - group.begin << " rows from " << group.begin << ", from tile "
           << group.first_tile << " and padded row " << group.first_tile * kTileLength;
  }
  return stream;
}

GroupTables::GroupTables(DeviceKind device, const Grouping& grouping)
    : by_index_(device, grouping.by_index()),
      by_tile_(device, grouping.by_tile()),
      groups_{grouping.count(), grouping.tiles(), reinterpret_cast<Group*>(by_index_.data()),
              reinterpret_cast<Group*>(by_tile_.data())} {}

Array lengthened(Array x, std::int64_t rows) {
  x.shape.rows = rows;
  x.elements.resize(x.shape.elements(), poison_bits(x.dtype));
  return x;
}

}  // namespace octavo::test
