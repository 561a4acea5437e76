// Where TMA and the tensor cores keep a byte of a box in shared memory.
#pragma once

namespace octavo {

inline constexpr int kSwizzleRowBytes = 128;
/// The pattern repeats after eight rows, and a box starts where it does.
inline constexpr int kSwizzleAlignment = 8 * kSwizzleRowBytes;

/// Each row permutes its 16-byte pieces, so that a column of them meets every bank once.
constexpr int swizzled_offset(int row, int byte) {
  return row * kSwizzleRowBytes + (byte ^ (row % 8 * 16));
}

}  // namespace octavo
