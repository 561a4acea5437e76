// Casts along rows, for `quantize` and for the codec. A row stays in its threads' registers between
// its amax and its cast, so it is read once.
#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/row_reduction.cuh"
#include "cuda/quantize/row_run.cuh"
#include "cuda/quantize/row_share.cuh"

namespace octavo::cuda {
namespace {

struct Parameters {
  RowCastJob job;
  RowSpread spread;
  Extent readable;
  int cluster_size;
};

__device__ void write_scale(const RowCastJob& job, const RowShare& share, float* to, float scale) {
  if (job.form.granularity == Granularity::tensor && (share.batch != 0 || share.row != 0)) return;
  *to = scale;
  if (!job.buckets.tagged) return;
  *reinterpret_cast<std::int32_t*>(to + 1) = job.buckets.tag(job.x.shape, share.row);
}

template <typename In, int Count>
inline constexpr int kThreadBytes = Count * sizeof(Chunk<In>);

/// Unless told that one block is enough, ptxas spills the smallest instances to fit in a second.
template <typename In, Fp8 Out, int Count, bool Regular>
__global__ void __launch_bounds__(kMaxRowCastThreads,
                                  kThreadBytes<In, Count> == kMinRowCastBytesPerThread ? 1 : 0)
    cast_rows_kernel(const __grid_constant__ Parameters parameters) {
  __shared__ RowReduction<Largest> row_amax;
  const RowCastJob& job = parameters.job;
  const CastForm& form = job.form;
  const Shape shape = job.x.shape;
  // A first pass runs backwards, so that the second starts on what it leaves in the cache.
  const RowShare share =
      parameters.spread.own(job.only_measures ? gridDim.x - 1 - blockIdx.x : blockIdx.x, Count);
  const std::int64_t first = share.first_piece * kChunkLength;
  const auto remaining = [&](std::int64_t columns) {
    return count_inside(first, share.exists ? columns : -kChunkLength,
                        (Count * kWarpThreads + 1) * kChunkLength);
  };
  // Only long rows fill the registers. A constant then puts every offset into its instruction.
  constexpr bool kIsLong = kThreadBytes<In, Count> == kMaxRowCastBytesPerThread;
  const std::int64_t stride = Regular ? 1 : job.x.strides.column;
  const In* const from = job.x.at<const In>(share.batch, share.row, 0) + first * stride;
  RowRun<In, Count, Regular> run(
      kIsLong ? kWarpThreads : share.lanes,
      remaining(Regular ? shape.columns : job.buckets.used_columns(shape, share.row)));
  const bool aligned = Regular || run.can_load_aligned(from, stride, parameters.readable);
  Out* const to = form.codes.at<Out>(share.batch, share.row, 0) + first;
  float* const scale = form.scales.at(share.batch, share.row, 0);
  float* const of_group = form.amax.at(share.batch, share.row, 0);
  const int codes_remaining = remaining(shape.columns);
  if (parameters.cluster_size > 1) row_amax.expect_cluster();
  // A small cast is all latency. The L2 cache is coherent, so it can be filled before the wait.
  if constexpr (kThreadBytes<In, Count> == kMinRowCastBytesPerThread) {
    run.prefetch(from, stride);
    // Irregular rows have more to do after it, so their addresses are worked out here too.
    if constexpr (!Regular) {
      asm volatile("" ::"l"(to), "l"(scale), "l"(of_group), "r"(codes_remaining));
    }
  }

  wait_for_earlier_kernels();
  run.load(from, first == 0, stride, aligned);
  reset_counters(job.reset);

  float multiplier = 1;
  if (form.source == ScaleSource::given) {
    if (share.exists) multiplier = 1.0F / *scale;
    run.turn_infinities_to_nan();
  } else {
    std::uint32_t amax = 0;
    if (form.source == ScaleSource::local || job.only_measures) {
      amax = row_amax.in_block(run.largest_magnitude());
      if (parameters.cluster_size > 1) amax = row_amax.in_cluster(amax, parameters.cluster_size);
    }
    if (form.source == ScaleSource::amax && share.exists) {
      if (job.only_measures && threadIdx.x == 0) raise_shared_amax(of_group, amax);
      if (!job.only_measures) amax = bits_of(*of_group);
    }
    if (job.only_measures) return;
    const Scaling scaling = form.rule(float_from_bits(amax));
    if (share.exists && first == 0) write_scale(job, share, scale, scaling.scale);
    multiplier = scaling.multiplier;
  }

  run.cast(multiplier, to, codes_remaining);
}

template <typename In, Fp8 Out, bool Regular>
auto kernel_for(int chunks_per_thread) {
  constexpr int kMost = kMaxRowCastBytesPerThread / sizeof(Chunk<In>);
  constexpr int kFewest = kMinRowCastBytesPerThread / sizeof(Chunk<In>);
  if (chunks_per_thread == kMost) return cast_rows_kernel<In, Out, kMost, Regular>;
  if (chunks_per_thread == kFewest) return cast_rows_kernel<In, Out, kFewest, Regular>;
  return cast_rows_kernel<In, Out, 2 * kFewest, Regular>;
}

}  // namespace

void cast_rows(const RowCastJob& job, cudaStream_t stream) {
  const bool is_local = job.form.source == ScaleSource::local;
  const Parameters parameters{job, RowSpread(job.x.shape, job.plan),
                              Extent::of(job.x, job.buckets.unused_columns),
                              is_local ? static_cast<int>(job.plan.blocks_per_row) : 1};
  Grid grid = parameters.spread.grid();
  grid.cluster_size = parameters.cluster_size;
  const bool regular = has_aligned_rows(job.x) && job.x.shape.columns % kChunkLength == 0 &&
                       job.buckets.unused_columns == 0;
  visit_float(job.x.dtype, [&]<typename In>(In) {
    visit_fp8(job.form.codes.dtype, [&]<typename Out>(Out) {
      const int chunks = job.plan.chunks_per_thread;
      launch(regular ? kernel_for<In, Out, true>(chunks) : kernel_for<In, Out, false>(chunks), grid,
             stream, parameters);
    });
  });
}

}  // namespace octavo::cuda
