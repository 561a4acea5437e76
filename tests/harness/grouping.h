// Groups of rows as the host knows them, worked out row by row and without the library.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include "harness/array.h"
#include "harness/integers.h"

namespace octavo::test {

class Grouping {
 public:
  static constexpr int kPadding = -1;
  static constexpr int kUnused = -2;
  /// The integers of a Group.
  static constexpr int kFields = 4;

  explicit Grouping(const std::vector<int>& sizes, int rest = 0);

  /// Has a short first group, an empty one, one past a tile, a lone row, a whole tile and a rest.
  static Grouping small() { return Grouping({83, 0, 129, 1, 128}, 37); }
  static Grouping large() { return Grouping({162, 0, 2577, 446, 0, 83, 1, 127, 128, 129}, 300); }
  /// No rest, only a rest, empty groups at both ends, and a lone row.
  static std::vector<Grouping> extremes();

  int count() const { return static_cast<int>(groups_.size()) - 1; }
  int rows() const { return groups_.back().end; }
  int padded_rows() const { return static_cast<int>(row_at_.size()); }
  int tiles() const { return padded_rows() / kTileLength; }
  int used_tiles() const { return groups_.back().first_tile; }

  /// The rest is number `count()`.
  const Group& group(std::int64_t index) const { return groups_[index]; }
  int group_of(std::int64_t row) const { return group_of_[row]; }
  bool is_rest(std::int64_t row) const { return group_of(row) == count(); }
  /// The row that stands at a place of a padded matrix, or kPadding or kUnused.
  int row_at(std::int64_t place) const { return row_at_[place]; }

  std::vector<std::int64_t> by_index() const;
  std::vector<std::int64_t> by_tile() const;

  /// The tiles that the groups use, with zeros for padding.
  Array pad(const Array& x) const;
  /// Poisons the rest's rows, which nothing may read.
  Array spoil_rest(Array x) const;

  /// Tells where each group lies, so that a failure's rows can be placed.
  friend std::ostream& operator<<(std::ostream& stream, const Grouping& grouping);

 private:
  std::vector<Group> groups_;
  std::vector<int> group_of_;
  std::vector<int> row_at_;
};

/// A grouping's tables on a device.
class GroupTables {
 public:
  GroupTables(DeviceKind device, const Grouping& grouping);

  const Groups& groups() const { return groups_; }

 private:
  IndexVector by_index_;
  IndexVector by_tile_;
  Groups groups_;
};

/// Appends rows of poison.
Array lengthened(Array x, std::int64_t rows);

}  // namespace octavo::test
