// The conversions of numerics/formats.h, a register at a time.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <type_traits>

#include "numerics/formats.h"

// An attribute, because a compiler flag would also put AVX2 into inline functions that the linker
// may then pick for every caller.
#define OCTAVO_AVX2 __attribute__((target("avx2,fma,f16c")))

namespace octavo::cpu::avx2 {

inline constexpr int kLanes = 8;

OCTAVO_AVX2 inline __m256i splat(std::uint32_t bits) {
  return _mm256_set1_epi32(static_cast<int>(bits));
}

OCTAVO_AVX2 inline __m256i magnitudes(__m256 values) {
  return _mm256_and_si256(_mm256_castps_si256(values), splat(kMagnitudeMask));
}

OCTAVO_AVX2 inline __m256i nan_mask(__m256 values) {
  return _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
}

OCTAVO_AVX2 inline __m256 with_canonical_nan(__m256 values, __m256i mask) {
  return _mm256_blendv_ps(values, _mm256_set1_ps(canonical_nan()), _mm256_castsi256_ps(mask));
}

template <typename T>
OCTAVO_AVX2 inline __m256 load_lanes(const T* from) {
  const auto* packed = reinterpret_cast<const __m128i*>(from);
  if constexpr (std::is_same_v<T, float>) {
    return _mm256_loadu_ps(from);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const __m256i widened = _mm256_cvtepu16_epi32(_mm_loadu_si128(packed));
    return _mm256_castsi256_ps(_mm256_slli_epi32(widened, 16));
  } else if constexpr (std::is_same_v<T, Float16>) {
    const __m256 values = _mm256_cvtph_ps(_mm_loadu_si128(packed));
    return with_canonical_nan(values, nan_mask(values));
  } else if constexpr (std::is_same_v<T, E5M2>) {
    // The code is the upper byte of a float16.
    const __m256 values =
        _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_loadl_epi64(packed)));
    return with_canonical_nan(values, nan_mask(values));
  } else {
    // With a zero put after its sign, the code is a float16 of another bias. NaN comes out as 480.
    constexpr float kRebias = 1 << (Float16::kBias - E4M3::kBias);
    const __m128i two_signs = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64(packed)), 7);
    const __m128i halves = _mm_andnot_si128(_mm_set1_epi16(0x4000), two_signs);
    const __m256 values = _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(kRebias));
    return with_canonical_nan(values,
                              _mm256_cmpgt_epi32(magnitudes(values), splat(bits_of(kLargest<T>))));
  }
}

template <typename T>
OCTAVO_AVX2 inline void store_lanes(__m256 any_values, T* to) {
  // The canonical NaN narrows to the NaN code of float16, and is cut to that of bfloat16.
  const __m256i nan = nan_mask(any_values);
  const __m256 values = with_canonical_nan(any_values, nan);
  auto* packed = reinterpret_cast<__m128i*>(to);
  if constexpr (std::is_same_v<T, float>) {
    _mm256_storeu_ps(to, values);
  } else if constexpr (std::is_same_v<T, Float16>) {
    _mm_storeu_si128(packed, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), splat(1));
    const __m256i rounding = _mm256_andnot_si256(nan, _mm256_add_epi32(odd, splat(0x7FFF)));
    const __m256i codes = _mm256_srli_epi32(_mm256_add_epi32(bits, rounding), 16);
    _mm_storeu_si128(packed, _mm_packus_epi32(_mm256_castsi256_si128(codes),
                                              _mm256_extracti128_si256(codes, 1)));
  }
}

/// Each lane's code without its sign. NaN saturates like any other large magnitude.
///
/// The adder does the rounding: a magnitude is added to an anchor whose last place is the spacing
/// of the codes in its binade. The anchor's low bits hold the code that the binade counts up from.
template <Fp8 T>
OCTAVO_AVX2 inline __m256i magnitude_codes(__m256 values) {
  constexpr int kDroppedBits = 23 - T::kMantissaBits;
  constexpr std::uint32_t kSmallestNormal = (128U - T::kBias) << 23;
  constexpr std::uint32_t kOffset = (kDroppedBits << 23) - (kSmallestNormal >> kDroppedBits);
  const __m256i clamped = _mm256_min_epi32(magnitudes(values), splat(bits_of(kLargest<T>)));
  const __m256i binade =
      _mm256_max_epi32(_mm256_and_si256(clamped, splat(kInfinityBits)), splat(kSmallestNormal));
  const __m256i anchor = _mm256_add_epi32(_mm256_add_epi32(binade, splat(kOffset)),
                                          _mm256_srli_epi32(binade, kDroppedBits));
  const __m256 sum = _mm256_add_ps(_mm256_castsi256_ps(clamped), _mm256_castsi256_ps(anchor));
  return _mm256_and_si256(_mm256_castps_si256(sum), splat(T::kNanCode));
}

/// Narrows 32 lanes to bytes, keeping their signs. The bytes come in shuffled groups of four.
OCTAVO_AVX2 inline __m256i narrow(const __m256i (&lanes)[4]) {
  return _mm256_packs_epi16(_mm256_packs_epi32(lanes[0], lanes[1]),
                            _mm256_packs_epi32(lanes[2], lanes[3]));
}

/// The codes of 32 values. Signs and NaNs are dealt with after narrowing, all at once.
template <Fp8 T>
OCTAVO_AVX2 inline __m256i encode_lanes(const __m256 (&values)[4]) {
  __m256i codes[4];
  __m256i signs[4];
  __m256i nans[4];
  for (int i = 0; i < 4; ++i) {
    codes[i] = magnitude_codes<T>(values[i]);
    signs[i] = _mm256_castps_si256(values[i]);
    nans[i] = nan_mask(values[i]);
  }
  const __m256i nan_code = _mm256_set1_epi8(T::kNanCode);
  const __m256i numbers =
      _mm256_or_si256(narrow(codes), _mm256_andnot_si256(nan_code, narrow(signs)));
  return _mm256_permutevar8x32_epi32(_mm256_blendv_epi8(numbers, nan_code, narrow(nans)),
                                     _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

}  // namespace octavo::cpu::avx2
