#include "cpu/pattern.h"

#include <algorithm>
#include <limits>

#include "cpu/strided.h"

namespace octavo::cpu {
namespace {

constexpr int kByteColumns = 2 * kSparseGroup;

}  // namespace

Pattern Pattern::of_kept(const float* values, std::int64_t columns, Keep keep) {
  return {values, columns, keep, /*takes_dropped=*/false};
}

Pattern Pattern::of_dropped(const float* values, std::int64_t columns, Keep keep) {
  return {values, columns, keep, /*takes_dropped=*/true};
}

Pattern::Pattern(const float* values, std::int64_t columns, Keep keep, bool takes_dropped)
    : columns_(static_cast<int>(columns)) {
  float keys[kSparseStepLength];
  for (int i = 0; i < columns_; ++i) keys[i] = sparse_key(values[i], keep);
  std::fill(keys + columns_, std::end(keys), -std::numeric_limits<float>::infinity());
  for (int group = 0; group < kStepGroups; ++group) {
    const float* key = keys + group * kSparseGroup;
    const SparseChoice choice =
        SparseChoice::of([&](int i, int j) { return key[i] >= key[j] ? ~0U : 0U; });
    nibbles_[group] = takes_dropped ? choice.others().nibble(1) : choice.nibble(1);
  }
}

Pattern::Pattern(const Metadata& metadata, const Piece& piece)
    : columns_(static_cast<int>(piece.columns)) {
  for (int byte = 0; byte < ceil_div(columns_, kByteColumns); ++byte) {
    const std::uint8_t both = *metadata.at(piece.stacked_row(), piece.column + byte * kByteColumns);
    nibbles_[2 * byte] = both & 0xF;
    nibbles_[2 * byte + 1] = both >> 4;
  }
}

void Pattern::store(const Metadata& metadata, const Piece& piece) const {
  for (int byte = 0; byte < kStepMetadataBytes; ++byte) {
    *metadata.at(piece.stacked_row(), piece.column + byte * kByteColumns) =
        nibbles_[2 * byte] | nibbles_[2 * byte + 1] << 4;
  }
}

template <typename Body>
void Pattern::for_each_place(const Body& body) const {
  for (int group = 0; group < ceil_div(columns_, kSparseGroup); ++group) {
    body(group * kSparseKept, group * kSparseGroup + (nibbles_[group] & 3));
    body(group * kSparseKept + 1, group * kSparseGroup + (nibbles_[group] >> 2));
  }
}

void Pattern::gather(const float* dense, float* kept) const {
  for_each_place([&](int i, int column) { kept[i] = column < columns_ ? dense[column] : 0.0F; });
}

void Pattern::scatter(const float* kept, float* dense) const {
  std::fill_n(dense, columns_, 0.0F);
  for_each_place([&](int i, int column) {
    if (column < columns_) dense[column] = kept[i];
  });
}

void load_expanded(const Kernels& kernels, const View& codes, const Metadata& metadata,
                   const Piece& piece, float* dense) {
  float kept[kStepKept];
  load_row(kernels, slice(codes, piece.kept()), 0, kept);
  Pattern(metadata, piece).scatter(kept, dense);
}

}  // namespace octavo::cpu
