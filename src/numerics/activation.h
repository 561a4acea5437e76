// The activations of an MLP or of a product's result, with their derivatives.
#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>

#include "numerics/host_device.h"
#include "numerics/sparsity.h"

namespace octavo {

/// A GEMM's epilogue takes all but `relu2`.
enum class Activation : std::uint8_t { silu, gelu, gelu_tanh, relu2, relu };

struct Activated {
  float value;
  float slope;
};

// The GPU approximates exp and the reciprocal, so its bits may differ from the CPU's. The error is
// a few float32 ulps near 0, and 1e-5 of the result far from it.
#ifdef __CUDA_ARCH__
/// Flushes results below 2^-126 to zero, which `__expf` spends three more instructions to avoid.
OCTAVO_HOST_DEVICE float exponential(float x) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x * std::numbers::log2e_v<float>));
  return power;
}
OCTAVO_HOST_DEVICE float reciprocal(float x) { return __fdividef(1.0F, x); }
#else
OCTAVO_HOST_DEVICE float exponential(float x) { return std::exp(x); }
OCTAVO_HOST_DEVICE float reciprocal(float x) { return 1.0F / x; }
#endif

OCTAVO_HOST_DEVICE float sigmoid(float x) { return reciprocal(1.0F + exponential(-x)); }

/// The activation of x and its derivative. SiLU and GELU are x times a factor that rises from 0 to
/// 1, and are not finite if x isn't.
template <Activation Kind>
OCTAVO_HOST_DEVICE Activated activate(float x) {
  if constexpr (Kind == Activation::relu2) {
    const float positive = rectify(x);
    return {positive * positive, 2.0F * positive};
  } else if constexpr (Kind == Activation::relu) {
    return {rectify(x), x > 0 ? 1.0F : 0.0F};
  } else if constexpr (Kind == Activation::gelu) {
    // The normal distribution's tail to within 7.5e-8: Abramowitz and Stegun, formula 26.2.17.
    const float density = 0.39894228F * exponential(-0.5F * x * x);
    const float t = reciprocal(1.0F + 0.2316419F * fabsf(x));
    const float tail =
        density * t *
        (0.31938153F +
         t * (-0.35656378F + t * (1.78147794F + t * (-1.82125598F + t * 1.33027443F))));
    const float factor = x < 0 ? tail : 1.0F - tail;
    return {x * factor, factor + x * density};
  } else if constexpr (Kind == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), which doesn't cancel in the negative tail.
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = kLinear * 0.044715F;
    // Past |x| = 20 the factor is exactly 0 or 1, and the cube could overflow.
    const float square = fminf(x * x, 400.0F);
    const float factor = sigmoid(x * (kLinear + kCubic * square));
    return {x * factor, factor + x * factor * (1.0F - factor) * (kLinear + 3.0F * kCubic * square)};
  } else {
    const float factor = sigmoid(x);
    return {x * factor, factor + x * factor * (1.0F - factor)};
  }
}

/// The gradient of an activation's input. As in PyTorch, not even a NaN passes a ReLU that is off.
template <Activation Kind>
OCTAVO_HOST_DEVICE float backpropagate(float gradient, float slope) {
  constexpr bool kRectifies = Kind == Activation::relu || Kind == Activation::relu2;
  return kRectifies && slope == 0 ? 0.0F : gradient * slope;
}

/// Calls `visitor.template operator()<Kind>()`, for any kind but `relu2`.
template <typename Visitor>
constexpr void visit_epilogue_activation(Activation kind, const Visitor& visitor) {
  using enum Activation;
  if (kind == relu) return visitor.template operator()<relu>();
  if (kind == gelu) return visitor.template operator()<gelu>();
  if (kind == gelu_tanh) return visitor.template operator()<gelu_tanh>();
  return visitor.template operator()<silu>();
}

template <typename Visitor>
constexpr void visit_activation(Activation kind, const Visitor& visitor) {
  if (kind == Activation::relu2) return visitor.template operator()<Activation::relu2>();
  visit_epilogue_activation(kind, visitor);
}

}  // namespace octavo
