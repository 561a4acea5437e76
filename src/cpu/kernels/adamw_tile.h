// AdamW's step for a tile with moments in FP8, in loops that a compiler can vectorize.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "numerics/adamw.h"
#include "octavo/quantized.h"

namespace octavo::cpu {

/// Elements past the end of a row are zeros.
struct AdamWTile {
  using Values = std::array<float, kTileLength>;
  using Words = std::array<std::uint32_t, kTileLength>;

  /// Fills the words and replaces the scales.
  void step() {
    static constexpr Words kLeaps = [] {
      Words leaps{};
      for (int i = 0; i < kTileLength; ++i) leaps[i] = RandomStream::leap(i);
      return leaps;
    }();
    for (int i = 0; i < kTileLength; ++i) {
      const Moments moments = coefficients.advance({firsts[i], roots[i]}, scales, gradients[i]);
      weights[i] = coefficients.updated(weights[i], coefficients.bounded(moments));
      firsts[i] = moments.first;
      roots[i] = moments.root;
    }
    std::uint32_t first_amax = 0;
    std::uint32_t root_amax = 0;
    for (int i = 0; i < kTileLength; ++i) {
      const Moments kept = finite_or_zero({firsts[i], roots[i]});
      firsts[i] = kept.first;
      roots[i] = kept.root;
      first_amax = std::max(first_amax, magnitude_bits(kept.first));
      root_amax = std::max(root_amax, magnitude_bits(kept.root));
    }
    const Scaling first = moment_scaling(float_from_bits(first_amax));
    const Scaling root = moment_scaling(float_from_bits(root_amax));
    scales = {first.scale, root.scale};
    visit_float(weight_dtype, [&]<typename T>(T) {
      for (int i = 0; i < kTileLength; ++i) {
        const std::uint32_t random = first_word * kLeaps[i];
        weight_words[i] = round_at_random<T>(weights[i], random);
        first_words[i] = round_at_random<E4M3>(firsts[i] * first.multiplier, random);
        root_words[i] = round_magnitude_at_random<E4M3>(roots[i] * root.multiplier, random);
      }
    });
  }

  AdamWCoefficients coefficients;
  DType weight_dtype = DType::float32;
  std::uint32_t first_word = 0;  ///< of the random stream
  Moments scales;
  Values weights;
  Values gradients;
  Values firsts;  ///< decoded, but not scaled, as are the roots
  Values roots;
  /// The results of `round_at_random`.
  Words weight_words;
  Words first_words;
  Words root_words;
};

}  // namespace octavo::cpu
