// The rotary embedding of one pair of features.
#pragma once

#include "numerics/host_device.h"

namespace octavo {

/// A feature's entries in the tables. Models give both partners the same, but nothing needs that.
struct Angle {
  float cos;
  float sin;
};

/// The transposed rotation is the gradient of the plain one.
OCTAVO_HOST_DEVICE void rotate_pair(float& first, float& second, Angle of_first, Angle of_second,
                                    bool is_transposed) {
  const float to_first = is_transposed ? second * of_second.sin : -second * of_first.sin;
  const float to_second = is_transposed ? -first * of_first.sin : first * of_second.sin;
  first = first * of_first.cos + to_first;
  second = second * of_second.cos + to_second;
}

}  // namespace octavo
