// 2:4 sparsity: choosing which two of four neighbouring values to keep.
#pragma once

#include <cstdint>
#include <limits>

#include "numerics/scale_rule.h"

namespace octavo {

inline constexpr int kSparseGroup = 4;
inline constexpr int kSparseKept = 2;

enum class SparseActivation : std::uint8_t { identity, relu2 };
enum class Keep : std::uint8_t { magnitude, value };

/// ReLU. NaN stays, and -0 becomes 0. `relu2` is ranked before its square, which keeps the order.
OCTAVO_HOST_DEVICE float rectify(float x) { return x <= 0 ? 0.0F : x; }

/// The key that a value is ranked by. Non-finite values rank highest, so pruning never hides all of
/// a group's. Positions past the end of a row have the key of minus infinity.
OCTAVO_HOST_DEVICE float sparse_key(float x, Keep keep) {
  if (!is_finite(x)) return std::numeric_limits<float>::infinity();
  return keep == Keep::magnitude && x < 0 ? -x : x;
}

/// Which positions of a group are kept, as masks. A mask has all bits of a lane set or none, and a
/// word may have a lane for each of several groups.
class SparseChoice {
 public:
  using Word = std::uint32_t;

  /// Ranks a group. `at_least(i, j)` is the mask of key i >= key j, and is called only for i < j,
  /// so the lower index wins a tie. The two values that win at least two comparisons are kept.
  template <typename AtLeast>
  OCTAVO_HOST_DEVICE static SparseChoice of(const AtLeast& at_least) {
    const Word ab = at_least(0, 1);
    const Word ac = at_least(0, 2);
    const Word ad = at_least(0, 3);
    const Word bc = at_least(1, 2);
    const Word bd = at_least(1, 3);
    const Word cd = at_least(2, 3);
    return {majority(ab, ac, ad), majority(~ab, bc, bd), majority(~ac, ~bc, cd),
            majority(~ad, ~bd, ~cd)};
  }

  /// The two positions that were dropped.
  constexpr SparseChoice others() const { return {~a_, ~b_, ~c_, ~d_}; }

  /// The first and the second kept value, picked from the group's values a, b, c and d.
  constexpr Word first(Word a, Word b, Word c) const { return pick(a_, a, pick(b_, b, c)); }
  constexpr Word second(Word b, Word c, Word d) const { return pick(d_, d, pick(c_, c, b)); }

  /// The group's metadata for the tensor cores: the first kept position in two bits, and the second
  /// in the next two. `ones` has a 1 at the lowest bit of each lane's nibble.
  constexpr Word nibble(Word ones) const {
    return first(0, ones, 2 * ones) | second(4 * ones, 8 * ones, 12 * ones);
  }

 private:
  constexpr SparseChoice(Word a, Word b, Word c, Word d) : a_(a), b_(b), c_(c), d_(d) {}

  static constexpr Word majority(Word x, Word y, Word z) { return (x & y) | (z & (x | y)); }
  static constexpr Word pick(Word mask, Word set, Word clear) {
    return (mask & set) | (~mask & clear);
  }

  Word a_;
  Word b_;
  Word c_;
  Word d_;
};

/// The metadata of two all-zero groups. A zero byte is invalid, as it names one position twice.
inline constexpr std::uint8_t kEmptyMetadata = 0x44;

}  // namespace octavo
