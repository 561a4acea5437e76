// The 2:4 choice: which two of four neighbours stay.
#pragma once

#include <cstdint>
#include <limits>

#include "numerics/scale_rule.h"

namespace octavo {

inline constexpr int kSparseGroup = 4;
inline constexpr int kSparseKept = 2;

enum class SparseActivation : std::uint8_t { identity, relu2 };
enum class Keep : std::uint8_t { magnitude, value };

/// Ranks come before the square, which keeps their order. NaN stays NaN, and -0 becomes 0.
OCTAVO_HOST_DEVICE float rectify(float x) { return x <= 0 ? 0.0F : x; }

/// What a value is ranked by. Nothing beats one that isn't finite, so a group never loses them
/// all. A place past the end of a row has the key of minus infinity.
OCTAVO_HOST_DEVICE float sparse_key(float x, Keep keep) {
  if (!is_finite(x)) return std::numeric_limits<float>::infinity();
  return keep == Keep::magnitude && x < 0 ? -x : x;
}

/// Which places of a group stay, as masks. A mask has all bits of a lane set or none, and a word
/// may have a lane for each of several groups.
class SparseChoice {
 public:
  using Word = std::uint32_t;

  /// `at_least(i, j)` is the mask of key i >= key j, and is asked only for i < j. So the lower
  /// index wins a tie, and the two that stay are those that win twice.
  template <typename AtLeast>
  OCTAVO_HOST_DEVICE static SparseChoice of(const AtLeast& at_least) {
    const Word ab = at_least(0, 1);
    const Word ac = at_least(0, 2);
    const Word ad = at_least(0, 3);
    const Word bc = at_least(1, 2);
    const Word bd = at_least(1, 3);
    const Word cd = at_least(2, 3);
    return {most(ab, ac, ad), most(~ab, bc, bd), most(~ac, ~bc, cd), most(~ad, ~bd, ~cd)};
  }

  /// The two that were dropped.
  constexpr SparseChoice others() const { return {~a_, ~b_, ~c_, ~d_}; }

  /// Of the group's values, in their order.
  constexpr Word first(Word a, Word b, Word c) const { return pick(a_, a, pick(b_, b, c)); }
  constexpr Word second(Word b, Word c, Word d) const { return pick(d_, d, pick(c_, c, b)); }

  /// What the tensor cores read: the first's place in two bits, and the second's in the next two.
  /// `ones` has a 1 where each lane wants its lowest.
  constexpr Word nibble(Word ones) const {
    return first(0, ones, 2 * ones) | second(4 * ones, 8 * ones, 12 * ones);
  }

 private:
  constexpr SparseChoice(Word a, Word b, Word c, Word d) : a_(a), b_(b), c_(c), d_(d) {}

  static constexpr Word most(Word x, Word y, Word z) { return (x & y) | (z & (x | y)); }
  static constexpr Word pick(Word mask, Word set, Word clear) {
    return (mask & set) | (~mask & clear);
  }

  Word a_;
  Word b_;
  Word c_;
  Word d_;
};

/// Two groups of zeros. A byte of zeros would be no valid metadata.
inline constexpr std::uint8_t kEmptyMetadata = 0x44;

}  // namespace octavo
