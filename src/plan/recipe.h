#pragma once

#include <cstdint>

namespace octavo {

/// How a layer casts its input X, its weight W and the incoming gradient G.
enum class Recipe : std::uint8_t {
  rowwise,     ///< X and W by rows, once; their scales are folded into tiles of G
  tensorwise,  ///< one scale each; G in e5m2
  blockwise,   ///< X and G in tiles of 1 x 128; W, and X as it is saved, in blocks of 128 x 128
  backward,    ///< a forward product of 16-bit operands, and the backward pass of `rowwise`
};

}  // namespace octavo
