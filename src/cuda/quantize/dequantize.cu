// From codes to values, for `dequantize` and for the codec. Most of the bytes are output, so a row
// is cut where the output is aligned: a piece is 16 bytes of it, wherever its codes then start.
#include "cuda/jobs.h"
#include "cuda/quantize/magnitudes.cuh"
#include "cuda/quantize/row_share.cuh"
#include "numerics/wire_format.h"

namespace octavo::cuda {
namespace {

/// A warp starts on a multiple of this, because writing part of a sector is slow.
constexpr int kSectorBytes = 32;

template <typename Out>
inline constexpr int kPieceLength = kRowAlignmentBytes / sizeof(Out);

/// One element at a time: for a row's ends, strided codes, and scales that need care.
template <Fp8 In, typename Out>
__device__ void convert_each(const DequantizeJob& job, const In* codes, const float* scales,
                             Out* out, std::int64_t begin, std::int64_t end) {
#pragma unroll 2
  for (std::int64_t column = begin; column < end; ++column) {
    const In code = codes[column * job.codes.strides.column];
    const float scale = scales[(column >> job.scales.column_shift) * job.scales.strides.column];
    out[column] = from_float<Out>(job.from_wire ? wire_value(wire_number<In>(code.bits), scale)
                                                : real_value<Out>(to_float(code), scale));
  }
}

/// Whole words around the piece, which starts `early` bytes into the first.
template <int Length, Fp8 In>
__device__ Chunk<In> load_words(const In* from, int early) {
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

enum class Scaled : std::uint8_t { on_wire, by_row, by_tile, by_column };

/// Converts whole pieces of one row.
template <Fp8 In, typename Out, Scaled Kind>
class PieceConverter {
 public:
  __device__ PieceConverter(const ScaleMap& map, const float* scales)
      : stride_(map.strides.column), scales_(scales), first_(*scales), divider_(first_) {}

  /// To be fetched with the piece's codes, so that the two loads wait together.
  __device__ float tile_scale(std::int64_t column) const {
    return Kind == Scaled::by_tile ? scales_[(column >> kTileShift) * stride_] : first_;
  }

  /// Writes nothing and returns false if the scales need care.
  __device__ bool operator()(const Chunk<In>& codes, float scale, std::int64_t column,
                             Out* to) const {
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
  static constexpr int kLength = kPieceLength<Out>;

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

template <Fp8 In, typename Out, Scaled Kind>
__global__ void dequantize_kernel(const __grid_constant__ DequantizeJob job,
                                  const __grid_constant__ RowSpread spread, int pieces_per_thread) {
  constexpr int kLength = kPieceLength<Out>;
  const RowShare share = spread.own(pieces_per_thread);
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

  const auto early =
      static_cast<int>(reinterpret_cast<std::uintptr_t>(out) % kSectorBytes / sizeof(Out));
  const std::int64_t first = share.first_piece * kLength - early;
  const int spacing = share.lanes * kLength;
  const int end = count_inside(first, columns, pieces_per_thread * spacing + kLength);
  const int begin = first < kLength ? -static_cast<int>(first) : -kLength;
  // Loading whole words reaches up to three codes beyond a piece, on either side.
  const int codes_early = static_cast<int>(reinterpret_cast<std::uintptr_t>(codes + first) % 4);
  const int margin = codes_early == 0 ? 0 : 3;
  const int last_whole = job.codes.strides.column != 1
                             ? -1
                             : min(end - margin - kLength, (pieces_per_thread - 1) * spacing);
  const auto is_whole = [&](int offset) {
    return offset >= begin + margin && offset <= last_whole;
  };

  const PieceConverter<In, Out, Kind> convert(job.scales, scales);
  Chunk<In> pieces[kMaxDequantizePieces];
  float piece_scales[kMaxDequantizePieces] = {};
  const auto load_pieces = [&](const auto& load) {
#pragma unroll
    for (int i = 0; i < kMaxDequantizePieces; ++i) {
      if (is_whole(i * spacing)) pieces[i] = load(codes + first + i * spacing);
      if (Kind != Scaled::by_tile || is_whole(i * spacing))
        piece_scales[i] = convert.tile_scale(first + i * spacing);
    }
  };
  if (kLength == kChunkLength && Chunk<In>::is_aligned(codes + first)) {
    load_pieces([](const In* from) { return Chunk<In>::load_aligned(from); });
  } else if (codes_early == 0) {
    load_pieces([](const In* from) { return load_words<kLength>(from, 0); });
  } else {
    load_pieces([&](const In* from) { return load_words<kLength>(from, codes_early); });
  }

  std::uint32_t undone = (1U << pieces_per_thread) - 1;
#pragma unroll
  for (int i = 0; i < kMaxDequantizePieces; ++i) {
    const std::int64_t column = first + i * spacing;
    if (is_whole(i * spacing) && convert(pieces[i], piece_scales[i], column, out + column))
      undone ^= 1U << i;
  }
  for (int offset = 0; undone != 0 && offset < end; undone /= 2, offset += spacing) {
    if (undone % 2 == 0) continue;
    convert_each(job, codes, scales, out, first + max(offset, begin),
                 first + min(offset + kLength, end));
  }
}

}  // namespace

void dequantize(const DequantizeJob& job, cudaStream_t stream) {
  visit_fp8(job.codes.dtype, [&]<typename In>(In) {
    visit_float(job.out.dtype, [&]<typename Out>(Out) {
      const bool aligned = has_aligned_rows(job.out, kSectorBytes) && job.starts == nullptr;
      const std::int64_t columns =
          job.codes.shape.columns + (aligned ? 0 : kSectorBytes / sizeof(Out) - 1);
      const RowCastPlan plan = plan_dequantize(ceil_div(columns, kPieceLength<Out>));
      const RowSpread spread(job.codes.shape, plan);
      auto* kernel = dequantize_kernel<In, Out, Scaled::by_column>;
      if (job.scales.column_shift != 0) kernel = dequantize_kernel<In, Out, Scaled::by_tile>;
      if (job.scales.strides.column == 0) kernel = dequantize_kernel<In, Out, Scaled::by_row>;
      if (job.from_wire) kernel = dequantize_kernel<In, Out, Scaled::on_wire>;
      launch(kernel, spread.grid(), stream, job, spread, plan.chunks_per_thread);
    });
  });
}

}  // namespace octavo::cuda
