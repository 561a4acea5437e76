// The activations of a gated MLP, with their derivatives.
#pragma once

#include <cmath>
#include <cstdint>

#include "numerics/host_device.h"

namespace octavo {

enum class Activation : std::uint8_t { silu, gelu, gelu_tanh };

struct Activated {
  float value;
  float slope;
};

/// The GPU's approximations are good to a few units of float32's last place near 0, and to 1e-5
/// of the result in the far negative tail. So its bits may differ from the CPU's.
OCTAVO_HOST_DEVICE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0F, 1.0F + __expf(-x));
#else
  return 1.0F / (1.0F + std::exp(-x));
#endif
}

/// Each is x times a factor that rises from 0 to 1. A non-finite x gives a non-finite value.
template <Activation Kind>
OCTAVO_HOST_DEVICE Activated activate(float x) {
  if constexpr (Kind == Activation::gelu) {
    constexpr float kSqrtHalf = 0.70710678F;
    constexpr float kPeakDensity = 0.39894228F;
    const float factor = 0.5F * erfcf(-kSqrtHalf * x);
    return {x * factor, factor + x * kPeakDensity * expf(-0.5F * x * x)};
  } else if constexpr (Kind == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), which doesn't cancel in the negative tail.
    constexpr float kLinear = 1.59576912F;
    constexpr float kCubic = kLinear * 0.044715F;
    // Past this the factor is exactly 0 or 1, and the cube could overflow.
    const float square = fminf(x * x, 400.0F);
    const float factor = sigmoid(x * (kLinear + kCubic * square));
    return {x * factor, factor + x * factor * (1.0F - factor) * (kLinear + 3.0F * kCubic * square)};
  } else {
    const float factor = sigmoid(x);
    return {x * factor, factor + x * factor * (1.0F - factor)};
  }
}

/// Calls `visitor.template operator()<Kind>()`.
template <typename Visitor>
constexpr decltype(auto) visit_activation(Activation kind, const Visitor& visitor) {
  using enum Activation;
  if (kind == gelu) return visitor.template operator()<gelu>();
  if (kind == gelu_tanh) return visitor.template operator()<gelu_tanh>();
  return visitor.template operator()<silu>();
}

}  // namespace octavo
