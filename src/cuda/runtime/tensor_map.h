#pragma once

#include <cuda.h>

#include "octavo/view.h"

namespace octavo::cuda {

/// Describes a view with aligned rows, which isn't empty, to TMA. A box is `box_rows` rows of 128
/// bytes, and lies in shared memory as plan/swizzle.h says.
CUtensorMap make_tensor_map(const View& view, int box_rows);

}  // namespace octavo::cuda
