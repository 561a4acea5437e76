// The dequantizer's fast paths, each of which makes a piece: 16 aligned bytes of output.
#pragma once

#include <cstdint>

#include "cuda/quantize/magnitudes.cuh"
#include "numerics/wire_format.h"
#include "plan/layout.h"
#include "plan/scale_map.h"

namespace octavo::cuda {

template <typename Out>
inline constexpr int kPieceLength = kRowAlignmentBytes / sizeof(Out);

template <typename Out, typename Value>
__device__ void store_piece(Out* to, const Value& value) {
  if constexpr (std::is_same_v<Out, float>) {
    *reinterpret_cast<float4*>(to) = {value(0), value(1), value(2), value(3)};
  } else {
    Chunk<Out>::from(value).store_aligned(to);
  }
}

enum class Scaled : std::uint8_t { on_wire, by_row, by_tile, by_column };

/// Converts whole pieces of one row.
template <Fp8 In, typename Out, Scaled Kind>
class PieceConverter {
 public:
  __device__ PieceConverter(const ScaleMap& map, const float* scales)
      : stride_(map.strides.column), scales_(scales), first_(*scales), divider_(first_) {}

  /// A piece's scale. Fetch it together with the codes, so that the two loads overlap.
  __device__ float tile_scale(std::int64_t column) const {
    return Kind == Scaled::by_tile ? scales_[(column >> kTileShift) * stride_] : first_;
  }

  /// Converts one piece. If its scales need the slow path, it writes nothing and returns false.
  __device__ bool operator()(const Chunk<In>& codes, float scale, std::int64_t column,
                             Out* to) const {
    [[maybe_unused]] constexpr int kLength = kPieceLength<Out>;
    if constexpr (Kind == Scaled::on_wire) {
      if (!divider_.is_exact()) return false;
      store_piece(to, [&](int i) {
        return divider_(
            wire_number<In>(static_cast<std::uint8_t>(codes.words[i / 4] >> i % 4 * 8)));
      });
      return true;
    } else if constexpr (Kind == Scaled::by_column) {
      const float* const first = scales_ + column * stride_;
      Chunk<float> scales;
      if (stride_ == 1 && Chunk<float>::is_aligned(first)) {
        scales = kLength == kChunkLength ? Chunk<float>::load_aligned(first)
                                         : Chunk<float>::load_head(first);
      } else {
        scales = Chunk<float>::gather(first, stride_, kLength);
      }
      return multiply(codes, to, float_from_bits(Magnitudes<float>(scales).largest_bits()),
                      [&](int i) { return scales[i]; });
    } else {
      const int in_tile = kTileLength - static_cast<int>(column & (kTileLength - 1));
      if (Kind == Scaled::by_row || in_tile >= kLength)
        return multiply(codes, to, fabsf(scale), [&](int) { return scale; });
      const float next = tile_scale(column + in_tile);
      return multiply(codes, to, ptx::max_or_nan(fabsf(scale), fabsf(next)),
                      [&](int i) { return i < in_tile ? scale : next; });
    }
  }

 private:
  /// Where nothing can overflow, `real_value` is a plain product.
  template <typename Scale>
  __device__ static bool multiply(const Chunk<In>& codes, Out* to, float largest_scale,
                                  const Scale& scale) {
    if (!(largest_scale * kLargest<In> <= kLargest<Out>)) return false;
    store_piece(to, [&](int i) { return codes[i] * scale(i); });
    return true;
  }

  std::int64_t stride_;
  const float* scales_;
  float first_;
  WireDivider divider_;
};

}  // namespace octavo::cuda
