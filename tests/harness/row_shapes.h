// Matrices whose rows take every path of the row kernels.
#pragma once

#include <cstdint>
#include <vector>

#include "octavo/view.h"

namespace octavo::test {

/// Several rows share a warp. Row counts lie on both sides of a warp's, and of the codec's 20.
inline std::vector<Shape> short_row_shapes() {
  std::vector<Shape> shapes;
  for (std::int64_t columns = 1; columns <= 70; ++columns) {
    shapes.push_back({1, 1 + columns * 11 % 41, columns});
  }
  return shapes;
}

/// A row takes a warp, a block, a cluster, and at last two passes in any dtype. The widths are odd
/// but for one, so that packed rows start at different places within 16 bytes.
inline constexpr Shape kLongRowShapes[] = {{1, 17, 513},  {1, 9, 4005},   {1, 3, 10000},
                                           {1, 3, 66679}, {1, 2, 123479}, {1, 2, (1 << 19) + 1}};

}  // namespace octavo::test
