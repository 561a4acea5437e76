// A 2:4 sparse FP8 matrix, or a stack of them, as the product reads it.
#pragma once

#include <cstdint>

#include "numerics/sparsity.h"
#include "plan/layout.h"
#include "plan/scale_map.h"

namespace octavo {

/// A step of a sparse product, which has as many codes as a dense one.
inline constexpr int kSparseStepLength = 256;
/// Of one row in one step.
inline constexpr int kStepMetadataBytes = kSparseStepLength / 8;

/// `Size` is an integer, or a compiler's symbolic size.
template <typename Size>
constexpr Size kept_columns(const Size& columns) {
  return ceil_div(columns, kSparseGroup) * kSparseKept;
}

template <typename Size>
constexpr Size metadata_bytes(const Size& rows, const Size& columns) {
  return ceil_div(columns, kSparseStepLength) * rows * kStepMetadataBytes;
}

/// A nibble for each group of four, the earlier group in the low half of a byte. It lies step by
/// step, and in a step row by row, so a tile's is one piece. The last step is filled up with
/// kEmptyMetadata.
struct Metadata {
  std::uint8_t* data = nullptr;  ///< aligned to 16 bytes
  std::int64_t rows = 0;         ///< of the whole stack

  static constexpr std::int64_t bytes(Shape dense) {
    return metadata_bytes(dense.batches * dense.rows, dense.columns);
  }

  constexpr explicit operator bool() const { return data != nullptr; }

  /// The byte of the eight columns around `column`. Each `wgmma` takes 64 columns of a row from two
  /// threads, so the even runs of 32 come first, and a thread gets a whole step in one load.
  constexpr std::int64_t offset(std::int64_t stacked_row, std::uint64_t column) const {
    const auto step = static_cast<std::int64_t>(column / kSparseStepLength);
    const auto in_step = static_cast<int>(column % kSparseStepLength);
    const int run = in_step / 32;
    return (step * rows + stacked_row) * kStepMetadataBytes +
           (run % 2 * 16 + run / 2 * 4 + in_step % 32 / 8);
  }

  constexpr std::uint8_t* at(std::int64_t stacked_row, std::int64_t column) const {
    return data + offset(stacked_row, column);
  }
};

struct SparseMatrix {
  Shape shape;  ///< as if it were dense
  /// e4m3 of `kept_shape`, with aligned rows. A kept place past the end of a row has a code of 0,
  /// unless the row's scale is NaN.
  View codes;
  Metadata metadata;
  ScaleMap scales;  ///< by row

  static constexpr Shape kept_shape(Shape dense) {
    return {dense.batches, dense.rows, kept_columns(dense.columns)};
  }
};

/// Neighbouring tokens are alike, so pruning among them ruins a weight's gradient. This order gives
/// each group of four a token from each quarter of the batch.
class TokenOrder {
 public:
  /// Of fewer than 2^31 tokens, as any product has.
  constexpr explicit TokenOrder(std::int64_t tokens)
      : tokens_(static_cast<std::uint32_t>(tokens)), quarter_(ceil_div(tokens_, kSparseGroup)) {}

  /// Whole steps, so some places stay empty.
  constexpr std::int64_t places() const { return round_up(tokens_, kSparseStepLength); }

  /// Negative for an empty place.
  constexpr int token_at(std::int64_t place) const {
    const std::uint32_t group = static_cast<std::uint32_t>(place) / kSparseGroup;
    const std::uint32_t token = static_cast<std::uint32_t>(place) % kSparseGroup * quarter_ + group;
    return group < quarter_ && token < tokens_ ? static_cast<int>(token) : -1;
  }

 private:
  std::uint32_t tokens_;
  std::uint32_t quarter_;
};

}  // namespace octavo
