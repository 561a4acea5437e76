// Arithmetic on all the values in a word: two of 16 bits, or one float32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <limits>
#include <type_traits>

#include "cuda/ptx/convert.cuh"

namespace octavo::cuda::ptx {

template <typename T>
class Packed {
 public:
  using Word = std::uint32_t;
  static constexpr bool kIsPair = sizeof(T) == 2;
  /// A 1 in each lane.
  static constexpr Word kOnes = kIsPair ? 0x00010001 : 1;
  static constexpr Word kMagnitudes = ~(kOnes << (8 * sizeof(T) - 1));

  __device__ static Word all(float value) {
    if constexpr (kIsPair) {
      return pack_pair<T>(value, value);
    } else {
      return bits_of(value);
    }
  }

  /// Built from bits, because ptxas would repeat the conversion in `all` at each use.
  __device__ static Word infinities() {
    if constexpr (kIsPair) {
      return kOnes * (T::kLargestCode + 1);
    } else {
      return bits_of(std::numeric_limits<float>::infinity());
    }
  }

  /// The mask of a >= b, which is clear where either is NaN.
  __device__ static Word at_least(Word a, Word b) {
    if constexpr (kIsPair) {
      return __hge2_mask(in(a), in(b));
    } else {
      return in(a) >= in(b) ? ~Word{0} : 0;
    }
  }

  /// The minimum. Where one is NaN, it gives the other.
  __device__ static Word smaller(Word a, Word b) {
    if constexpr (kIsPair) {
      return out(__hmin2(in(a), in(b)));
    } else {
      return out(fminf(in(a), in(b)));
    }
  }

  __device__ static Word rectified(Word a) {
    if constexpr (kIsPair) {
      return out(__hmax2_nan(in(a), in(0)));
    } else {
      return out(max_or_nan(in(a), 0));
    }
  }

  __device__ static Word infinities_to_nan(Word a) {
    if constexpr (kIsPair) {
      return out(__hfma2(in(a), in(0), in(a)));
    } else {
      return out(fmaf(in(a), 0, in(a)));
    }
  }

 private:
  using Native =
      std::conditional_t<!kIsPair, float,
                         std::conditional_t<std::is_same_v<T, Float16>, __half2, __nv_bfloat162>>;

  __device__ static Native in(Word word) { return reinterpret_cast<const Native&>(word); }
  __device__ static Word out(const Native& value) { return reinterpret_cast<const Word&>(value); }
};

/// The square root, to within two ulps.
__device__ inline float sqrt_approx(float x) {
  float root = 0;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(x));
  return root;
}

}  // namespace octavo::cuda::ptx
