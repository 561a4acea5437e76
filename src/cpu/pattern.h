// The 2:4 pattern of a sparse row, for one step or less at a time.
#pragma once

#include <array>
#include <cstdint>

#include "cpu/kernels/kernels.h"
#include "cpu/regions.h"
#include "plan/sparse_matrix.h"

namespace octavo::cpu {

inline constexpr int kStepGroups = kSparseStepLength / kSparseGroup;
inline constexpr int kStepKept = kStepGroups * kSparseKept;

/// Columns of one row that lie within a step, and start at a multiple of 8.
struct Piece : Region {
  std::int64_t matrix_rows;

  std::int64_t stacked_row() const { return batch * matrix_rows + row; }

  /// The region of the piece's kept codes.
  Region kept() const {
    return {batch, row, column / kSparseGroup * kSparseKept, 1,
            ceil_div(columns, kSparseGroup) * kSparseKept};
  }
};

class Pattern {
 public:
  /// The pattern of the kept, or the dropped, values among at most a step of them.
  static Pattern of_kept(const float* values, std::int64_t columns, Keep keep);
  static Pattern of_dropped(const float* values, std::int64_t columns, Keep keep);

  Pattern(const Metadata& metadata, const Piece& piece);

  /// Writes the metadata of a whole step, which starts at `piece`.
  void store(const Metadata& metadata, const Piece& piece) const;

  /// Copies the kept values out of `dense`. A position past the end gives 0.
  void gather(const float* dense, float* kept) const;
  /// Copies the kept values into `dense`, and zeroes its other positions.
  void scatter(const float* kept, float* dense) const;

 private:
  Pattern(const float* values, std::int64_t columns, Keep keep, bool takes_dropped);

  /// Calls `body(index among the kept, column)` for each kept place.
  template <typename Body>
  void for_each_place(const Body& body) const;

  int columns_;
  std::array<std::uint8_t, kStepGroups> nibbles_;
};

/// Decodes a piece's codes into their places, with zeros between them.
void load_expanded(const Kernels& kernels, const View& codes, const Metadata& metadata,
                   const Piece& piece, float* dense);

}  // namespace octavo::cpu
