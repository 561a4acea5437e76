// The 128-byte swizzle, in which TMA and the tensor cores lay out a box in shared memory.
#pragma once

namespace octavo {

inline constexpr int kSwizzleRowBytes = 128;
/// The pattern repeats every eight rows, and a box must start where the pattern does.
inline constexpr int kSwizzleAlignment = 8 * kSwizzleRowBytes;

/// Each row permutes its 16-byte pieces, so that a column of pieces has no bank conflict.
constexpr int swizzled_offset(int row, int byte) {
  return row * kSwizzleRowBytes + (byte ^ (row % 8 * 16));
}

// A warp's accumulators cover 16 rows. In each eight columns, a lane holds a pair of neighbouring
// values in each of two rows.

/// The offset of a lane's pair in its upper row, within the eight columns that start at `byte`.
constexpr int pair_offset(int lane, int byte, int element_bytes) {
  return swizzled_offset(lane / 4, byte + lane % 4 * 2 * element_bytes);
}

/// The distance from a lane's upper pair to its lower one.
inline constexpr int kLowerPairBytes = 8 * kSwizzleRowBytes;

/// The row offset that a lane gives `stmatrix` or `ldmatrix`, so that the warp moves its 16-bit
/// pairs of the sixteen columns that start at `byte`.
constexpr int matrix_row_offset(int lane, int byte) {
  return swizzled_offset(lane % 16, byte + lane / 16 * 16);
}

}  // namespace octavo
