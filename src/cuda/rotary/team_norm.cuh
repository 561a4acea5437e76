// The norm of a team's features of one token.
#pragma once

#include "cuda/quantize/row_reduction.cuh"
#include "cuda/rotary/head_lane.cuh"

namespace octavo::cuda {

/// Lives in shared memory. Sums alternate between the two, so that one's barrier also separates the
/// uses of the other.
using TeamSums = RowReduction<Sum>[2];

/// A team is a row of its block's threads, all of which make each call together.
template <typename Lane>
class TeamNorm {
 public:
  /// Reads the weight, so it comes after `wait_for_earlier_kernels`.
  __device__ TeamNorm(const HeadNorm& norm, const RotaryPlan& plan, const Lane& lane,
                      TeamSums& sums)
      : norm_(norm),
        lane_(lane),
        sums_(sums),
        weight_(load_weight(norm, lane)),
        inverse_count_(1.0F /
                       static_cast<float>(plan.tensors[plan.tensor_of(blockIdx.x)].heads_per_team *
                                          plan.layout.size)) {}

  /// The team's mean of `term(i)`, which must be zero where a lane has no feature.
  template <typename Term>
  __device__ float mean(const Term& term) {
    float halves[kLanePieces] = {};
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) halves[i / kChunkLength] += term(i);
    turn_ ^= 1;
    return sums_[turn_].in_block(halves[0] + halves[1]) * inverse_count_;
  }

  /// Subtracts their mean from the values, if the norm is centered.
  __device__ void center(Fragment& values) {
    if (!norm_.is_centered) return;
    const float middle = mean([&](int i) { return values[i]; });
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) {
      if (lane_.has_feature(i)) values[i] -= middle;
    }
  }

  /// Returns the inverse of the root mean square, by which it has multiplied.
  __device__ float normalize(Fragment& values) {
    center(values);
    const float inverse_rms =
        rsqrtf(mean([&](int i) { return values[i] * values[i]; }) + norm_.epsilon);
#pragma unroll
    for (float& value : values) value *= inverse_rms;
    return inverse_rms;
  }

  __device__ void apply_weight(Fragment& values) const {
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) values[i] *= weight_[i];
  }

  /// Few norms have a bias, so it gets no registers, and is read for each token from the L1 cache.
  __device__ void apply_bias(Fragment& values) const {
    if (norm_.bias.data == nullptr) return;
    const Fragment bias = to_floats(lane_.load(lane_.cursor(norm_.bias)));
#pragma unroll
    for (int i = 0; i < kLaneFeatures; ++i) values[i] += bias[i];
  }

 private:
  __device__ static Fragment load_weight(const HeadNorm& norm, const Lane& lane) {
    const bool is_given = norm.weight.data != nullptr;
    Fragment weight = is_given ? to_floats(lane.load(lane.cursor(norm.weight))) : Fragment{};
#pragma unroll
    for (float& value : weight) value += is_given ? norm.weight_offset : 1.0F;
    return weight;
  }

  const HeadNorm& norm_;
  const Lane& lane_;
  TeamSums& sums_;
  Fragment weight_;
  float inverse_count_;
  int turn_ = 0;
};

}  // namespace octavo::cuda
