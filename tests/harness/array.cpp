#include "harness/array.h"

#include "numerics/formats.h"

namespace octavo::test {

float decode(DType dtype, std::uint32_t bits) {
  switch (dtype) {
    case DType::float16: return to_float(Float16{static_cast<std::uint16_t>(bits)});
    case DType::bfloat16: return to_float(BFloat16{static_cast<std::uint16_t>(bits)});
    case DType::e4m3: return to_float(E4M3{static_cast<std::uint8_t>(bits)});
    case DType::e5m2: return to_float(E5M2{static_cast<std::uint8_t>(bits)});
    default: return float_from_bits(bits);
  }
}

std::uint32_t encode(DType dtype, float value) {
  switch (dtype) {
    case DType::float16: return from_float<Float16>(value).bits;
    case DType::bfloat16: return from_float<BFloat16>(value).bits;
    case DType::e4m3: return from_float<E4M3>(value).bits;
    case DType::e5m2: return from_float<E5M2>(value).bits;
    default: return bits_of(is_nan(value) ? canonical_nan() : value);
  }
}

}  // namespace octavo::test
