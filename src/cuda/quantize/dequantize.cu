// From codes to values, for `dequantize` and for the codec. Most of the bytes are output, so a row
// is cut where the output is aligned: a piece is 16 bytes of it, wherever its codes then start.
#include "cuda/jobs.h"
#include "cuda/quantize/chunk.cuh"
#include "cuda/quantize/row_share.cuh"
#include "numerics/wire_format.h"

namespace octavo::cuda {
namespace {

template <typename Out>
inline constexpr int kPieceLength = kRowAlignmentBytes / sizeof(Out);

/// One element at a time: for a row's ends, strided codes, and scales that need care.
template <Fp8 In, typename Out>
__device__ __noinline__ void convert_each(const In* codes, std::int64_t stride, const float* scales,
                                          const DequantizeJob& job, Out* out, std::int64_t begin,
                                          int count) {
#pragma unroll 2
  for (std::int64_t column = begin; column < begin + count; ++column) {
    const In code = codes[column * stride];
    const float scale = scales[(column >> job.scales.column_shift) * job.scales.strides.column];
    out[column] = from_float<Out>(job.from_wire ? wire_value(wire_number<In>(code.bits), scale)
                                                : real_value<Out>(to_float(code), scale));
  }
}

/// Whole words around the piece, which may reach three bytes beyond it on either side.
template <int Length, Fp8 In>
__device__ Chunk<In> load_codes(const In* from) {
  if (Length == kChunkLength && Chunk<In>::is_aligned(from)) return Chunk<In>::load_aligned(from);
  const int early = static_cast<int>(reinterpret_cast<std::uintptr_t>(from) % 4);
  const auto* const aligned = reinterpret_cast<const std::uint32_t*>(from - early);
  std::uint32_t words[Length / 4 + 1] = {};
#pragma unroll
  for (int i = 0; i <= Length / 4; ++i) {
    if (i < Length / 4 || early > 0) words[i] = aligned[i];
  }
  Chunk<In> codes;
#pragma unroll
  for (int i = 0; i < Length / 4; ++i)
    codes.words[i] = __funnelshift_r(words[i], words[i + 1], early * 8);
  return codes;
}

template <typename Out, typename Value>
__device__ void store_piece(Out* to, const Value& value) {
  if constexpr (std::is_same_v<Out, float>) {
    *reinterpret_cast<float4*>(to) = {value(0), value(1), value(2), value(3)};
  } else {
    Chunk<Out>::from(value).store_aligned(to);
  }
}

enum class Scaled : std::uint8_t { on_wire, by_row, within_row };

/// Each of these converts a whole piece, or returns false if its scales need care.
template <Fp8 In, typename Out, Scaled Kind>
class PieceConverter {
 public:
  __device__ PieceConverter(const ScaleMap& map, const float* scales)
      : map_(map), scales_(scales), first_(*scales), divider_(first_) {}

  __device__ bool operator()(const Chunk<In>& codes, std::int64_t column, Out* to) const {
    if constexpr (Kind == Scaled::on_wire) {
      if (!divider_.is_exact()) return false;
      store_piece(to, [&](int i) {
        return divider_(
            wire_number<In>(static_cast<std::uint8_t>(codes.words[i / 4] >> i % 4 * 8)));
      });
    } else {
      float scales[kLength];
      fetch_scales(column, scales);
      float largest = 0;
#pragma unroll
      for (const float scale : scales) largest = ptx::max_or_nan(largest, fabsf(scale));
      if (!(largest * kLargest<In> <= kLargest<Out>)) return false;
      store_piece(to, [&](int i) { return codes[i] * scales[i]; });
    }
    return true;
  }

 private:
  static constexpr int kLength = kPieceLength<Out>;

  __device__ void fetch_scales(std::int64_t column, float (&scales)[kLength]) const {
    const auto at = [&](int i) {
      return scales_ + ((column + i) >> map_.column_shift) * map_.strides.column;
    };
    if (Kind == Scaled::by_row || at(0) == at(kLength - 1)) {
      const float scale = Kind == Scaled::by_row ? first_ : *at(0);
#pragma unroll
      for (float& own : scales) own = scale;
    } else if (map_.column_shift == 0 && map_.strides.column == 1 &&
               Chunk<float>::is_aligned(at(0))) {
#pragma unroll
      for (int i = 0; i < kLength; i += 4) {
        const float4 four = *reinterpret_cast<const float4*>(at(0) + i);
        scales[i] = four.x;
        scales[i + 1] = four.y;
        scales[i + 2] = four.z;
        scales[i + 3] = four.w;
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLength; ++i) scales[i] = *at(i);
    }
  }

  const ScaleMap& map_;
  const float* scales_;
  float first_;
  WireDivider divider_;
};

template <Fp8 In, typename Out, Scaled Kind>
__global__ void dequantize_kernel(const __grid_constant__ DequantizeJob job,
                                  const __grid_constant__ RowSpread spread) {
  constexpr int kLength = kPieceLength<Out>;
  const RowShare share = spread.own(kDequantizePieces);
  const In* const codes = job.codes.at<const In>(share.batch, share.row, 0);
  const float* const scales = job.scales.at(share.batch, share.row, 0);
  Out* out = job.out.at<Out>(share.batch, share.row, 0);
  std::int64_t columns = job.codes.shape.columns;
  wait_for_earlier_kernels();
  if (!share.exists) return;
  if (Kind == Scaled::on_wire && job.starts != nullptr) {
    const std::int64_t* const start =
        job.starts + share.batch * (job.codes.shape.rows + 1) + share.row;
    out = job.out.at<Out>(share.batch, 0, 0) + start[0];
    columns = min(start[1], job.out.shape.columns) - start[0];
  }

  const int early =
      static_cast<int>(reinterpret_cast<std::uintptr_t>(out) % kRowAlignmentBytes / sizeof(Out));
  const std::int64_t first = share.first_piece * kLength - early;
  const int spacing = share.lanes * kLength;
  const int remaining =
      count_inside(first, columns, kDequantizePieces * kWarpThreads * kLength + 4);
  const int margin = reinterpret_cast<std::uintptr_t>(codes + first) % 4 == 0 ? 0 : 3;
  const auto is_whole = [&](int i) {
    return job.codes.strides.column == 1 &&
           (i > 0 && spacing > kLength ? true : first + i * spacing >= margin) &&
           i * spacing + kLength + margin <= remaining;
  };
  Chunk<In> pieces[kDequantizePieces];
#pragma unroll
  for (int i = 0; i < kDequantizePieces; ++i) {
    if (is_whole(i)) pieces[i] = load_codes<kLength>(codes + first + i * spacing);
  }

  const PieceConverter<In, Out, Kind> convert(job.scales, scales);
#pragma unroll
  for (int i = 0; i < kDequantizePieces; ++i) {
    if (i * spacing >= remaining) break;
    const std::int64_t column = first + i * spacing;
    if (is_whole(i) && convert(pieces[i], column, out + column)) continue;
    const int before_row = column < 0 ? early : 0;
    convert_each(codes, job.codes.strides.column, scales, job, out, column + before_row,
                 min(remaining - i * spacing, kLength) - before_row);
  }
}

}  // namespace

void dequantize(const DequantizeJob& job, cudaStream_t stream) {
  visit_fp8(job.codes.dtype, [&]<typename In>(In) {
    visit_float(job.out.dtype, [&]<typename Out>(Out) {
      const int early =
          has_aligned_rows(job.out) && job.starts == nullptr ? 0 : kPieceLength<Out> - 1;
      const RowSpread spread(
          job.codes.shape,
          plan_dequantize(ceil_div(job.codes.shape.columns + early, kPieceLength<Out>)));
      auto* kernel = dequantize_kernel<In, Out, Scaled::within_row>;
      if (job.scales.strides.column == 0) kernel = dequantize_kernel<In, Out, Scaled::by_row>;
      if (job.from_wire) kernel = dequantize_kernel<In, Out, Scaled::on_wire>;
      launch(kernel, spread.grid(), stream, job, spread);
    });
  });
}

}  // namespace octavo::cuda
