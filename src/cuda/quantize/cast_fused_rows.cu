// The row cast with a normalization, a gated product or a gather before it, all in the same
// registers.
#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/pruning_tally.cuh"
#include "cuda/quantize/regular_row.cuh"
#include "cuda/quantize/row_reduction.cuh"

namespace octavo::cuda {
namespace {

template <typename In>
inline constexpr int kChunks = kFusedBytesPerThread / sizeof(Chunk<In>);
template <typename In>
using Row = RegularRow<kChunks<In>>;

template <typename In>
struct Normalized {
  using Source = RmsNorm;
  static_assert(kMostNormColumns <= kMaxRowCastThreads * kChunks<In> * kChunkLength,
                "the sum of squares stays within a block");

  __device__ static auto compute(const RmsNorm& norm, const Row<In>& row) {
    __shared__ RowReduction<Sum> row_sum;
    auto x = row.template load<In>(norm.x);
    float squares = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks<In>; ++chunk) {
#pragma unroll
      for (int i = 0; i < kChunkLength; ++i) squares = fmaf(x[chunk][i], x[chunk][i], squares);
      x[chunk].keep_packed();
    }
    const float mean = row_sum.in_block(squares) / static_cast<float>(norm.x.shape.columns);
    const float inverse_rms = rsqrtf(mean + norm.epsilon);
    if (row.leads()) norm.inverse_rms[row.index()] = inverse_rms;
#pragma unroll
    for (int chunk = 0; chunk < kChunks<In>; ++chunk) {
      const Chunk<In> weight = row.at(0).template load_chunk<In>(norm.weight, chunk);
      x[chunk] = Chunk<In>::from(
          [&](int i) { return x[chunk][i] * inverse_rms * (norm.weight_offset + weight[i]); });
    }
    return x;
  }
};

template <typename In, Activation Kind>
struct Gated {
  using Source = GatedProduct;

  __device__ static auto compute(const GatedProduct& product, const Row<In>& row) {
    auto gate = row.template load<In>(product.gate);
    auto up = row.template load<In>(product.up);
    const bool is_weighted = product.row_weights != nullptr && row.exists();
    const float weight = is_weighted ? product.row_weights[row.index()] : 1.0F;
#pragma unroll
    for (int chunk = 0; chunk < kChunks<In>; ++chunk) {
      gate[chunk] = Chunk<In>::from(
          [&](int i) { return activate<Kind>(gate[chunk][i]).value * up[chunk][i] * weight; });
    }
    return gate;
  }
};

template <typename In>
struct Gated<In, Activation::relu2> {
  using Source = GatedProduct;

  __device__ static auto compute(const GatedProduct& product, const Row<In>& row) {
    auto x = row.template load<In>(product.gate);
    PruningTally tally;
#pragma unroll
    for (int chunk = 0; chunk < kChunks<In>; ++chunk) {
      tally.add(x[chunk]);
      x[chunk] =
          Chunk<In>::from([&](int i) { return activate<Activation::relu2>(x[chunk][i]).value; });
    }
    tally.deliver(product.counts, row.index());
    return x;
  }
};

template <typename In>
struct Gathered {
  using Source = GatheredRows;

  __device__ static auto compute(const GatheredRows& rows, const Row<In>& row) {
    return row.at(row.exists() ? rows.source_rows[row.index()] : 0).template load<In>(rows.x);
  }
};

template <typename Source>
struct Parameters {
  FusedRowJob<Source> job;
  RowSpread spread;
  std::int64_t columns;
  int cluster_size;
};

template <typename In, typename Formula>
__global__ void __launch_bounds__(kMaxRowCastThreads, 1) cast_fused_rows_kernel(
    const __grid_constant__ Parameters<typename Formula::Source> parameters) {
  __shared__ RowReduction<Largest> row_amax;
  const auto& job = parameters.job;
  const Row<In> row(parameters.spread.own(blockIdx.x, kChunks<In>), parameters.columns);
  if (parameters.cluster_size > 1) row_amax.expect_cluster();

  wait_for_earlier_kernels();
  const auto values = Formula::compute(job.source, row);
  reset_counters(job.reset);
  if (job.values.data != nullptr) return row.store(values, job.values);

  std::uint32_t amax = row_amax.in_block(values.largest_magnitude());
  if (parameters.cluster_size > 1) amax = row_amax.in_cluster(amax, parameters.cluster_size);
  const Scaling scaling = job.form.rule(float_from_bits(amax));
  if (row.leads()) *job.form.scales.at(0, row.index(), 0) = scaling.scale;
  row.cast(values, scaling.multiplier, job.form.codes);
}

template <typename In, typename Formula, typename Source>
void launch_rows(const FusedRowJob<Source>& job, Shape shape, cudaStream_t stream) {
  const RowSpread spread(shape, job.plan);
  Grid grid = spread.grid();
  if (job.values.data == nullptr) grid.cluster_size = static_cast<int>(job.plan.blocks_per_row);
  launch(cast_fused_rows_kernel<In, Formula>, grid, stream,
         {job, spread, shape.columns, grid.cluster_size});
}

}  // namespace

void cast_normalized(const FusedRowJob<RmsNorm>& job, cudaStream_t stream) {
  visit_float(job.source.x.dtype, [&]<typename In>(In) {
    launch_rows<In, Normalized<In>>(job, job.source.x.shape, stream);
  });
}

void cast_gated(const FusedRowJob<GatedProduct>& job, cudaStream_t stream) {
  visit_float(job.source.gate.dtype, [&]<typename In>(In) {
    visit_activation(job.source.activation, [&]<Activation Kind>() {
      launch_rows<In, Gated<In, Kind>>(job, job.source.gate.shape, stream);
    });
  });
}

void cast_gathered(const FusedRowJob<GatheredRows>& job, cudaStream_t stream) {
  const Shape shape{1, job.source.count, job.source.x.shape.columns};
  visit_float(job.source.x.dtype,
              [&]<typename In>(In) { launch_rows<In, Gathered<In>>(job, shape, stream); });
}

}  // namespace octavo::cuda
