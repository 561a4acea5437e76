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

// A warp's sums cover 16 rows. In each eight columns, a lane has two neighbours in two rows.

/// A lane's pair in its upper row, of the eight columns that start at `byte`.
constexpr int pair_offset(int lane, int byte, int element_bytes) {
  return swizzled_offset(lane / 4, byte + lane % 4 * 2 * element_bytes);
}

/// From there to the pair in its lower row.
inline constexpr int kLowerPairBytes = 8 * kSwizzleRowBytes;

/// What a lane names to `stmatrix` or `ldmatrix`, so that the warp moves its 16-bit pairs of the
/// sixteen columns that start at `byte`.
constexpr int matrix_row_offset(int lane, int byte) {
  return swizzled_offset(lane % 16, byte + lane / 16 * 16);
}

}  // namespace octavo
