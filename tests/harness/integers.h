// Vectors of integers in a device's memory: indices, offsets and tables.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "harness/buffer.h"
#include "harness/compare.h"
#include "plan/groups.h"

namespace octavo::test {

struct IndexLayout {
  bool is_wide = false;
  int stride = 1;

  friend std::ostream& operator<<(std::ostream& stream, const IndexLayout& layout) {
    return stream << (layout.is_wide ? "int64" : "int32") << " with stride " << layout.stride;
  }
};

inline constexpr IndexLayout kIndexLayouts[] = {{false, 1}, {true, 1}, {false, 3}, {true, 2}};

/// An input, with poison between its elements.
class IndexVector {
 public:
  IndexVector(DeviceKind device, const std::vector<std::int64_t>& values, IndexLayout layout = {});

  const Indices& indices() const { return indices_; }
  /// For the default layout.
  int* data() const { return reinterpret_cast<int*>(buffer_.bytes().data()); }

 private:
  Buffer buffer_;
  Indices indices_;
};

/// An output of int32, between two guards. Poison would be -1, which jobs write, so it starts as
/// a number that is no index.
class IntegerOutput {
 public:
  IntegerOutput(DeviceKind device, std::int64_t count);

  int* data() const;

  /// A failure counts in entries of `fields` integers each.
  Verdict holds(std::string_view name, const std::vector<std::int64_t>& wanted,
                int fields = 1) const;
  Verdict keeps_guards(std::string_view name) const;

 private:
  std::vector<int> download() const;

  Buffer buffer_;
};

}  // namespace octavo::test
