// The AVX2 kernels. Each processes whole registers, and leaves the tail to the portable kernel.
#include "cpu/kernels/kernels.h"

#ifdef __x86_64__

#include <cpuid.h>

#include <algorithm>

#include "cpu/kernels/adamw_tile.h"
#include "cpu/kernels/avx2_formats.h"
#include "plan/gemm_job.h"

namespace octavo::cpu {
namespace avx2 {
namespace {

template <typename T>
OCTAVO_AVX2 void load_as(const T* from, DType dtype, int count, float* values) {
  int i = 0;
#pragma GCC unroll 4
  for (; i + kLanes <= count; i += kLanes) _mm256_storeu_ps(values + i, load_lanes(from + i));
  if (i < count) portable_kernels().load(from + i, dtype, count - i, values + i);
}

void load(const void* from, DType dtype, int count, float* values) {
  const auto as = [&]<typename T>(T) {
    load_as(static_cast<const T*>(from), dtype, count, values);
  };
  visit_dtype(dtype, as);
}

template <typename T>
OCTAVO_AVX2 void store_as(const float* values, int count, DType dtype, T* to) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store_lanes(_mm256_loadu_ps(values + i), to + i);
  if (i < count) portable_kernels().store(values + i, count - i, dtype, to + i);
}

void store(const float* values, int count, DType dtype, void* to) {
  visit_float(dtype, [&]<typename T>(T) { store_as(values, count, dtype, static_cast<T*>(to)); });
}

template <Fp8 T>
OCTAVO_AVX2 void encode_as(const float* values, Factors multipliers, int count, DType dtype,
                           std::uint8_t* codes) {
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    __m256 scaled[4];
    for (int part = 0; part < 4; ++part) {
      const int first = i + part * kLanes;
      const __m256 factors = multipliers.uniform ? _mm256_broadcast_ss(multipliers.data)
                                                 : _mm256_loadu_ps(multipliers.data + first);
      scaled[part] = _mm256_mul_ps(_mm256_loadu_ps(values + first), factors);
    }
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(codes + i), encode_lanes<T>(scaled));
  }
  if (!multipliers.uniform) multipliers.data += i;
  if (i < count) portable_kernels().encode(values + i, multipliers, count - i, dtype, codes + i);
}

void encode(const float* values, Factors multipliers, int count, DType dtype, std::uint8_t* codes) {
  visit_fp8(dtype, [&]<typename T>(T) { encode_as<T>(values, multipliers, count, dtype, codes); });
}

OCTAVO_AVX2 float amax(const float* values, int count, float initial) {
  __m256i lanes = splat(bits_of(initial));
  int i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    const __m256i pair = _mm256_max_epi32(magnitudes(_mm256_loadu_ps(values + i)),
                                          magnitudes(_mm256_loadu_ps(values + i + kLanes)));
    lanes = _mm256_max_epi32(lanes, pair);
  }
  __m128i half = _mm_max_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1));
  half = _mm_max_epi32(half, _mm_srli_si128(half, 8));
  half = _mm_max_epi32(half, _mm_srli_si128(half, 4));
  const float largest = _mm_cvtss_f32(_mm_castsi128_ps(half));
  return i < count ? portable_kernels().amax(values + i, count - i, largest) : largest;
}

OCTAVO_AVX2 void amax_each(const float* values, int count, float* amaxes) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const __m256i raised = _mm256_max_epi32(_mm256_castps_si256(_mm256_loadu_ps(amaxes + i)),
                                            magnitudes(_mm256_loadu_ps(values + i)));
    _mm256_storeu_ps(amaxes + i, _mm256_castsi256_ps(raised));
  }
  if (i < count) portable_kernels().amax_each(values + i, count - i, amaxes + i);
}

constexpr int kSquare = 16;

/// Interleaving the two halves rotates the eight bits of a byte's (row, column) by one place, so
/// four rounds of it exchange row and column.
OCTAVO_AVX2 void transpose_square(CodeRows from, CodeRows to) {
  __m128i rows[kSquare];
  for (int i = 0; i < kSquare; ++i) {
    rows[i] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from.from(i, 0).data));
  }
#pragma GCC unroll 4
  for (int round = 0; round < 4; ++round) {
    __m128i mixed[kSquare];
    for (int i = 0; i < kSquare / 2; ++i) {
      mixed[2 * i] = _mm_unpacklo_epi8(rows[i], rows[i + kSquare / 2]);
      mixed[2 * i + 1] = _mm_unpackhi_epi8(rows[i], rows[i + kSquare / 2]);
    }
    for (int i = 0; i < kSquare; ++i) rows[i] = mixed[i];
  }
  for (int i = 0; i < kSquare; ++i) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to.from(i, 0).data), rows[i]);
  }
}

OCTAVO_AVX2 void transpose(CodeRows from, int rows, int columns, CodeRows to) {
  for (int column = 0; column < columns; column += kSquare) {
    for (int row = 0; row < rows; row += kSquare) {
      const int height = std::min(kSquare, rows - row);
      const int width = std::min(kSquare, columns - column);
      if (height == kSquare && width == kSquare) {
        transpose_square(from.from(row, column), to.from(column, row));
      } else {
        portable_kernels().transpose(from.from(row, column), height, width, to.from(column, row));
      }
    }
  }
}

OCTAVO_AVX2 void multiply(const PatchProduct& given) {
  static_assert(kPanelColumns == 2 * kLanes);
  const PatchProduct product = given;  // a local copy, which vector stores can't alias
  __m256 left[kSliverRows];
  __m256 right[kSliverRows];
#pragma GCC unroll 6
  for (int row = 0; row < kSliverRows; ++row) {
    left[row] = right[row] = _mm256_setzero_ps();
    __builtin_prefetch(product.totals + row * product.totals_stride);
  }
#pragma GCC unroll 4
  for (int k = 0; k < product.depth; ++k) {
    const __m256 b_left = _mm256_loadu_ps(product.panel + k * kPanelColumns);
    const __m256 b_right = _mm256_loadu_ps(product.panel + k * kPanelColumns + kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kSliverRows; ++row) {
      const __m256 a = _mm256_set1_ps(product.sliver[row * kGemmStepLength + k]);
      left[row] = _mm256_fmadd_ps(a, b_left, left[row]);
      right[row] = _mm256_fmadd_ps(a, b_right, right[row]);
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kSliverRows; ++row) {
    const __m256 scale = _mm256_set1_ps(product.scales[row]);
    float* totals = product.totals + row * product.totals_stride;
    _mm256_storeu_ps(totals, _mm256_fmadd_ps(left[row], scale, _mm256_loadu_ps(totals)));
    totals += kLanes;
    _mm256_storeu_ps(totals, _mm256_fmadd_ps(right[row], scale, _mm256_loadu_ps(totals)));
  }
}

/// The portable loops, inlined here so that the compiler vectorizes them.
[[gnu::flatten]] OCTAVO_AVX2 void step_adamw(AdamWTile& tile) { tile.step(); }

constexpr Kernels kKernels{load, store, encode, amax, amax_each, transpose, multiply, step_adamw};

bool is_supported() {
  // Not every compiler's __builtin_cpu_supports knows F16C.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  return f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

}  // namespace
}  // namespace avx2

const Kernels* avx2_kernels() {
  static const bool supported = avx2::is_supported();
  return supported ? &avx2::kKernels : nullptr;
}

}  // namespace octavo::cpu

#else

const octavo::cpu::Kernels* octavo::cpu::avx2_kernels() { return nullptr; }

#endif
