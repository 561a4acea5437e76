// Turns FP8 codes into values, for `dequantize` and for the codec. Most of the bytes are output, so
// a row is cut into pieces of 16 aligned output bytes, wherever their codes start.
#include "cuda/jobs.h"
#include "cuda/quantize/piece_converter.cuh"
#include "cuda/quantize/row_share.cuh"

namespace octavo::cuda {
namespace {

/// A warp starts on a multiple of this, because writing part of a sector is slow.
constexpr int kSectorBytes = 32;

/// The slow path, one element at a time: for a row's ends, strided codes and extreme scales.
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

/// Loads a piece's codes as aligned words. The piece starts `early` bytes into the first word.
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

template <Fp8 In, typename Out, Scaled Kind>
__global__ void dequantize_kernel(const __grid_constant__ DequantizeJob job,
                                  const __grid_constant__ RowSpread spread, int pieces_per_thread) {
  constexpr int kLength = kPieceLength<Out>;
  const RowShare share = spread.own(blockIdx.x, pieces_per_thread);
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
      const RowCastPlan plan = plan_dequantize(columns, job.out.dtype, job.from_wire);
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
