// A consumer warp scales its 16 rows of a tile, adds the bias and sends them out.
//
// The rows leave in slices of 128 bytes through the warp's own corner of shared memory, so no warp
// waits for another, and TMA drains the slices while the next tile's main loop runs.
#pragma once

#include "cuda/gemm/config.cuh"
#include "cuda/ptx/convert.cuh"
#include "cuda/ptx/copy.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class Epilogue {
 public:
  using Totals = float[Config::kTileColumns / 2];

  __device__ Epilogue(const Parameters& parameters, SharedMemory<Config>& shared, int consumer_warp)
      : parameters_(parameters), shared_(shared), warp_(consumer_warp) {}

  __device__ void run(const TileOrigin& tile, Totals& totals) {
    apply_terms(totals);
    visit_float(parameters_.job.out.dtype, [&]<typename Out>(Out) { store<Out>(tile, totals); });
  }

  /// Returns when TMA has read the warp's slices, so that they can be reused or given up.
  __device__ static void wait_for_slices() {
    if (ptx::elect_one()) ptx::wait_for_stores_to_read();
    __syncwarp();
  }

 private:
  /// A thread holds two neighbouring columns of each eight, in two rows eight apart.
  static constexpr int kGroupColumns = 8;
  static constexpr int kGroupSums = 4;

  __device__ void apply_terms(Totals& totals) {
    shared_.terms_ring.wait_until_full(terms_at_);
    const int row = warp_ * kWarpRows + ptx::lane() / 4;
    const float row_scales[] = {shared_.row_scales[row], shared_.row_scales[row + 8]};
#pragma unroll
    for (int group = 0; group < Config::kTileColumns / kGroupColumns; ++group) {
      const float4 terms = *reinterpret_cast<const float4*>(
          &shared_.column_terms[group * kGroupColumns + ptx::lane() % 4 * 2]);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* const pair = &totals[group * kGroupSums + 2 * half];
        pair[0] = fmaf(pair[0], row_scales[half] * terms.x, terms.y);
        pair[1] = fmaf(pair[1], row_scales[half] * terms.z, terms.w);
      }
    }
    shared_.terms_ring.release(terms_at_);
    terms_at_.advance();
  }

  /// A float32 tile takes two rounds.
  template <typename Out>
  __device__ void store(const TileOrigin& tile, const Totals& totals) {
    constexpr int kSliceColumns = kSwizzleRowBytes / sizeof(Out);
    constexpr int kSlices = Config::kOutputSlices;
    auto& slices = shared_.slices[warp_];
#pragma unroll
    for (int column = 0; column < Config::kTileColumns; column += kSlices * kSliceColumns) {
      const auto origin = [&](int slice) {
        return ptx::BoxOrigin{tile.column + column + slice * kSliceColumns,
                              tile.row + warp_ * kWarpRows, tile.batch};
      };
      wait_for_slices();
#pragma unroll
      for (int i = 0; i < kSlices; ++i)
        stage<Out>(slices[i], &totals[(column + i * kSliceColumns) / 2]);
      ptx::fence_for_tma();
      __syncwarp();
      if (!parameters_.stores_by_tma) {
#pragma unroll 1
        for (int i = 0; i < kSlices; ++i) store_unaligned<Out>(slices[i], origin(i));
      } else if (ptx::elect_one()) {
#pragma unroll
        for (int i = 0; i < kSlices; ++i) ptx::store_box(parameters_.out_map, origin(i), slices[i]);
        ptx::commit_stores();
      }
    }
  }

  template <typename Out>
  __device__ static void stage(std::uint8_t* slice, const float* values) {
    const int lane = ptx::lane();
#pragma unroll
    for (int byte = 0; byte < kSwizzleRowBytes; byte += 32) {
      const float* const v = values + byte / sizeof(Out) / 2;
      if constexpr (std::is_same_v<Out, float>) {
        std::uint8_t* const upper = slice + swizzled_offset(lane / 4, byte + lane % 4 * 8);
        *reinterpret_cast<float2*>(upper) = {v[0], v[1]};
        *reinterpret_cast<float2*>(upper + 8 * kSwizzleRowBytes) = {v[2], v[3]};
      } else {
        ptx::store_matrices(slice + swizzled_offset(lane % 16, byte + lane / 16 * 16),
                            {ptx::pack_pair<Out>(v[0], v[1]), ptx::pack_pair<Out>(v[2], v[3]),
                             ptx::pack_pair<Out>(v[4], v[5]), ptx::pack_pair<Out>(v[6], v[7])});
      }
    }
  }

  /// For rows that TMA can't address. Lanes write neighbouring elements, so the stores coalesce.
  template <typename Out>
  __device__ void store_unaligned(const std::uint8_t* slice, ptx::BoxOrigin at) const {
    const View& out = parameters_.job.out;
    const int rows = min(kWarpRows, static_cast<int>(out.shape.rows) - at.row);
    const int columns = static_cast<int>(out.shape.columns) - at.column;
    Out* to = out.at<Out>(at.batch, at.row, 0) + at.column;
#pragma unroll 2
    for (int row = 0; row < rows; ++row, to += out.strides.row) {
#pragma unroll
      for (int first = 0; first < kSwizzleRowBytes / int{sizeof(Out)}; first += kWarpThreads) {
        const int column = first + ptx::lane();
        const int offset = swizzled_offset(row, column * sizeof(Out));
        if (column < columns) to[column] = *reinterpret_cast<const Out*>(slice + offset);
      }
    }
  }

  const Parameters& parameters_;
  SharedMemory<Config>& shared_;
  int warp_;
  Ring<1>::Position terms_at_;
};

}  // namespace octavo::cuda::gemm
