// The arithmetic of a RowNorm. Its kernels all share it, so that they give the same bits.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>

#include "cuda/quantize/regular_row.cuh"
#include "cuda/quantize/row_reduction.cuh"
#include "plan/fused_jobs.h"

namespace octavo::cuda {

/// What a kernel's instance knows of its job. `Other` is the element type of the tensors that may
/// differ from x in dtype: `In`, or else AnyFloat.
template <typename InType, typename OtherType, bool Basic>
struct NormConfig {
  using In = InType;
  using Other = OtherType;
  static constexpr bool kIsBasic = Basic;
};

/// Calls `visitor(Config{})` with the leanest configuration for a norm and its job's other tensors.
template <typename Visitor>
void visit_norm(const RowNorm& norm, std::initializer_list<View> others, const Visitor& visitor) {
  const auto is_alike = [&](const View& view) { return norm.shares_dtype(view); };
  const bool has_one_dtype =
      is_alike(norm.weight) && is_alike(norm.bias) && std::ranges::all_of(others, is_alike);
  visit_float(norm.x.dtype, [&]<typename In>(In) {
    if (!has_one_dtype) return visitor(NormConfig<In, AnyFloat, false>{});
    if (norm.is_basic()) return visitor(NormConfig<In, In, true>{});
    visitor(NormConfig<In, In, false>{});
  });
}

struct alignas(8) RowStatistics {
  float mean;
  float inverse_rms;

  template <bool Basic>
  __device__ static RowStatistics load(const RowNorm& norm, std::int64_t row, bool exists) {
    return {!Basic && exists && norm.mean != nullptr ? norm.mean[row] : 0.0F,
            exists ? norm.inverse_rms[row] : 0.0F};
  }

  __device__ float standardize(float x) const { return (x - mean) * inverse_rms; }
};

/// A chunk of the weight plus its offset. Past the row's end, it is the offset.
template <typename Config>
__device__ Chunk<float> load_weight(const RowNorm& norm, std::int64_t column, bool exists) {
  const auto weight = load_chunk_at<typename Config::Other>(
      norm.weight, 0, column, exists && (Config::kIsBasic || norm.weight.data != nullptr));
  return Chunk<float>::from([&](int i) { return norm.weight_offset + weight[i]; });
}

/// The weight and the bias for one chunk of columns.
template <typename Config>
class Affine {
 public:
  __device__ Affine(const RowNorm& norm, std::int64_t column, bool exists)
      : weight_(load_weight<Config>(norm, column, exists)) {
    if (Config::kIsBasic || norm.bias.data == nullptr) return;
    const auto bias = load_chunk_at<typename Config::Other>(norm.bias, 0, column, exists);
    bias_ = Chunk<float>::from([&](int i) { return bias[i]; });
  }

  template <typename Out>
  __device__ Chunk<Out> normalize(const Chunk<typename Config::In>& x,
                                  RowStatistics statistics) const {
    return Chunk<Out>::from([&](int i) {
      const float standardized = statistics.standardize(x[i]);
      return Config::kIsBasic ? standardized * weight_[i]
                              : fmaf(standardized, weight_[i], bias_[i]);
    });
  }

 private:
  Chunk<float> weight_;
  /// Adding minus zero changes no bit, not even the sign of a zero.
  Chunk<float> bias_ = Chunk<float>::from([](int) { return -0.0F; });
};

/// Finds the statistics of a row that lies in the block's registers, and writes them. The variance
/// takes a second reduction, because mean(x²) - mean(x)² cancels in a row with a large mean.
template <bool Basic, typename In, int Count>
__device__ RowStatistics measure_row(const RowNorm& norm, const RegularRow<Count>& row,
                                     RowRun<In, Count, true>& x) {
  static_assert(kMaxNormColumns <= kMaxRowCastThreads * Count * kChunkLength,
                "the sums stay within a block");
  __shared__ RowReduction<Sum> of_values;
  __shared__ RowReduction<Sum> of_squares;
  const auto columns = static_cast<float>(norm.x.shape.columns);
  RowStatistics statistics{};
  if (!Basic && norm.mean != nullptr) {
    float sum = 0;
#pragma unroll
    for (int chunk = 0; chunk < Count; ++chunk) {
#pragma unroll
      for (int i = 0; i < kChunkLength; ++i) sum += x[chunk][i];
      x[chunk].keep_packed();
    }
    statistics.mean = of_values.in_block(sum) / columns;
    if (row.leads()) norm.mean[row.index()] = statistics.mean;
  }
  float squares = 0;
#pragma unroll
  for (int chunk = 0; chunk < Count; ++chunk) {
    // A zero past the row's end isn't zero once it is centered.
    if (!Basic && !row.has_chunk(chunk)) continue;
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) {
      const float centered = x[chunk][i] - statistics.mean;
      squares = fmaf(centered, centered, squares);
    }
    x[chunk].keep_packed();
  }
  statistics.inverse_rms = rsqrtf(of_squares.in_block(squares) / columns + norm.epsilon);
  if (row.leads()) norm.inverse_rms[row.index()] = statistics.inverse_rms;
  return statistics;
}

}  // namespace octavo::cuda
