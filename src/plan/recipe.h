#pragma once

#include <cstdint>

namespace octavo {

/// How a layer casts its input X, its weight W and the incoming gradient G.
enum class Recipe : std::uint8_t {
  rowwise,     ///< X and W by rows, once; their scales are folded into tiles of G
  tensorwise,  ///< one scale each; G in e5m2
};

}  // namespace octavo
