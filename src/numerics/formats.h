// The element types, and conversion between each of them and float32.
#pragma once

#include <cstdint>
#include <limits>
#include <type_traits>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

#include "numerics/host_device.h"
#include "octavo/view.h"

namespace octavo {

/// A float narrower than float32. `LargestCode` encodes its largest finite value.
template <typename Bits, int MantissaBits, int Bias, Bits LargestCode>
struct NarrowFloat {
  static constexpr int kMantissaBits = MantissaBits;
  static constexpr int kBias = Bias;
  static constexpr Bits kLargestCode = LargestCode;
  static constexpr int kSignShift = 8 * sizeof(Bits) - 1;
  static constexpr Bits kNanCode = (1U << kSignShift) - 1;

  Bits bits;
};

using Float16 = NarrowFloat<std::uint16_t, 10, 15, 0x7BFF>;
using BFloat16 = NarrowFloat<std::uint16_t, 7, 127, 0x7F7F>;
using E4M3 = NarrowFloat<std::uint8_t, 3, 7, 0x7E>;  // has no infinity
using E5M2 = NarrowFloat<std::uint8_t, 2, 15, 0x7B>;

template <typename T>
concept Fp8 = std::is_same_v<T, E4M3> || std::is_same_v<T, E5M2>;

template <typename T>
inline constexpr float kLargest = std::numeric_limits<float>::max();
template <>
inline constexpr float kLargest<Float16> = 65504.0F;
template <>
inline constexpr float kLargest<BFloat16> = 0x1.FEp127F;
template <>
inline constexpr float kLargest<E4M3> = 448.0F;
template <>
inline constexpr float kLargest<E5M2> = 57344.0F;

/// Converts to float32, exactly.
template <typename T>
OCTAVO_HOST_DEVICE float to_float(T value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return float_from_bits(std::uint32_t{value.bits} << 16);
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_same_v<T, Float16>) {
    return __half2float(__ushort_as_half(value.bits));
#endif
  } else {
    constexpr std::uint32_t kRebias = (127 - T::kBias) << 23;
    const std::uint32_t code = value.bits & T::kNanCode;
    const std::uint32_t sign = (std::uint32_t{value.bits} >> T::kSignShift) << 31;
    if (code > T::kLargestCode) {
      constexpr bool kHasInfinity = T::kLargestCode + 1U != T::kNanCode;
      const bool infinite = kHasInfinity && code == T::kLargestCode + 1U;
      return infinite ? float_from_bits(sign | kInfinityBits) : canonical_nan();
    }
    const float normal = float_from_bits((code << (23 - T::kMantissaBits)) + kRebias);
    // For a subnormal code, `normal` has a false implicit one and half the true weight. Undo both.
    const float magnitude =
        code >> T::kMantissaBits != 0 ? normal : 2 * (normal - float_from_bits(kRebias));
    return float_from_bits(sign | bits_of(magnitude));
  }
}

/// Rounds to nearest even, as the GPU's conversions do: FP8 saturates, even from infinity, the
/// 16-bit types overflow to infinity, and NaN becomes the code with all but the sign bit set.
template <typename T>
OCTAVO_HOST_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    using Bits = decltype(T::bits);
    constexpr int kDroppedBits = 23 - T::kMantissaBits;
    constexpr std::uint32_t kRebias = (127 - T::kBias) << 23;
    constexpr std::uint32_t kOverflowCode = T::kLargestCode + (Fp8<T> ? 0 : 1);
    if (is_nan(value)) return {T::kNanCode};
    const std::uint32_t magnitude = magnitude_bits(value);
    std::uint32_t code = 0;
    if (magnitude < kRebias + (1U << 23)) {
      // Subnormal: add a number whose ulp is the subnormal spacing, so that the adder rounds.
      constexpr std::uint32_t kAnchor = kRebias + ((kDroppedBits + 1U) << 23);
      code = bits_of(float_from_bits(magnitude) + float_from_bits(kAnchor)) - kAnchor;
    } else {
      const std::uint32_t odd = (magnitude >> kDroppedBits) & 1U;
      code = (magnitude - kRebias + (1U << (kDroppedBits - 1)) - 1U + odd) >> kDroppedBits;
    }
    const std::uint32_t sign = (bits_of(value) >> 31) << T::kSignShift;
    return {static_cast<Bits>(sign | (code < kOverflowCode ? code : kOverflowCode))};
  }
}

/// Calls `function(T{})` with the element type of float16 or bfloat16.
template <typename Function>
constexpr decltype(auto) visit_half(DType dtype, const Function& function) {
  if (dtype == DType::bfloat16) return function(BFloat16{});
  return function(Float16{});
}

/// Calls `function(T{})` with the element type of float32, float16 or bfloat16.
template <typename Function>
constexpr decltype(auto) visit_float(DType dtype, const Function& function) {
  if (dtype == DType::bfloat16) return function(BFloat16{});
  if (dtype == DType::float16) return function(Float16{});
  return function(float{});
}

/// Calls `function(T{})` with the element type of e4m3 or e5m2.
template <typename Function>
constexpr decltype(auto) visit_fp8(DType dtype, const Function& function) {
  if (dtype == DType::e4m3) return function(E4M3{});
  return function(E5M2{});
}

/// Calls `function(T{})` with the element type of any dtype.
template <typename Function>
constexpr decltype(auto) visit_dtype(DType dtype, const Function& function) {
  return is_fp8(dtype) ? visit_fp8(dtype, function) : visit_float(dtype, function);
}

}  // namespace octavo
