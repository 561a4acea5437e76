// How a row's threads get its multiplier, for each ScaleSource of a RowCastJob.
#pragma once

#include "cuda/quantize/magnitudes.cuh"
#include "cuda/quantize/row_reduction.cuh"
#include "cuda/quantize/row_share.cuh"

namespace octavo::cuda {

/// The geometry of a RowCastJob's launch.
struct RowLaunch {
  RowSpread spread;
  int cluster_size;

  explicit RowLaunch(const RowCastJob& job)
      : spread(job.x.shape, job.plan),
        cluster_size(
            job.form.source == ScaleSource::local ? static_cast<int>(job.plan.blocks_per_row) : 1) {
  }

  Grid grid() const {
    Grid grid = spread.grid();
    grid.cluster_size = cluster_size;
    return grid;
  }

  /// The thread's part of a row. An amax pass runs backwards, so that the cast starts on what it
  /// leaves in the cache.
  __device__ RowShare own(const RowCastJob& job, int pieces_per_thread) const {
    return spread.own(job.amax_only ? gridDim.x - 1 - blockIdx.x : blockIdx.x, pieces_per_thread);
  }
};

class RowScaling {
 public:
  /// All threads of the block construct this before they wait for earlier kernels.
  __device__ RowScaling(const RowCastJob& job, const RowShare& share, int cluster_size,
                        RowReduction<Largest>& shared)
      : job_(job),
        share_(share),
        cluster_size_(cluster_size),
        shared_(shared),
        scale_(job.form.scales.at(share.batch, share.row, 0)),
        of_group_(job.form.amax.at(share.batch, share.row, 0)) {
    if (cluster_size > 1) shared.expect_cluster();
  }

  /// Makes the compiler compute the addresses here, and not where they are used.
  __device__ void materialize_addresses() const { asm volatile("" ::"l"(scale_), "l"(of_group_)); }

  __device__ float given_multiplier() const { return share_.exists ? 1.0F / *scale_ : 1.0F; }

  /// Returns the multiplier, and writes the scale. `largest()` gives the bits of the thread's
  /// largest magnitude. In an amax-only pass the result means nothing.
  template <typename OwnLargest>
  __device__ float find_multiplier(const OwnLargest& largest) const {
    const CastForm& form = job_.form;
    std::uint32_t amax = 0;
    if (form.source == ScaleSource::local || job_.amax_only) {
      amax = shared_.in_block(largest());
      if (cluster_size_ > 1) amax = shared_.in_cluster(amax, cluster_size_);
    }
    if (form.source == ScaleSource::amax && share_.exists) {
      if (job_.amax_only && threadIdx.x == 0) atomic_max(of_group_, amax);
      if (!job_.amax_only) amax = bits_of(*of_group_);
    }
    if (job_.amax_only) return 0;
    const Scaling scaling = form.rule(float_from_bits(amax));
    if (share_.exists && share_.first_piece == 0) write_scale(scaling.scale);
    return scaling.multiplier;
  }

 private:
  __device__ void write_scale(float scale) const {
    const bool is_first_row = share_.batch == 0 && share_.row == 0;
    if (job_.form.granularity == Granularity::tensor && !is_first_row) return;
    *scale_ = scale;
    if (!job_.buckets.tagged) return;
    *reinterpret_cast<std::int32_t*>(scale_ + 1) = job_.buckets.tag(job_.x.shape, share_.row);
  }

  const RowCastJob& job_;
  const RowShare& share_;
  int cluster_size_;
  RowReduction<Largest>& shared_;
  float* scale_;
  float* of_group_;
};

}  // namespace octavo::cuda
