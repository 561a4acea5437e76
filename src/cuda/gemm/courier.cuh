// The warp that does the epilogue's errands in global memory, so that the consumers never wait for
// it: it fetches a tile's scales and bias, and sends the finished tile out.
#pragma once

#include "cuda/gemm/loaders.cuh"

namespace octavo::cuda::gemm {

template <typename Config>
class Courier {
 public:
  __device__ Courier(const Parameters& parameters, SharedMemory<Config>& shared)
      : parameters_(parameters), job_(parameters.job), shared_(shared) {}

  __device__ void run() {
    const int slice_columns = kSwizzleRowBytes / element_bytes(job_.out.dtype);
    for_each_tile(shared_, [&](const Tile& tile) {
      if (parameters_.has_terms) fetch_terms(parameters_.order.operands(tile.origin));
      const auto [batch, row, column] = tile.origin;
#pragma unroll 1
      for (int sent = 0; sent < Config::kTileColumns; sent += kSlices * slice_columns) {
        collect_slices();
#pragma unroll 1
        for (int i = 0; i < kSlices; ++i) {
          send(shared_.slices[i], {column + sent + i * slice_columns, row, batch});
        }
      }
    });
    wait_for_slices_to_leave();
  }

 private:
  static constexpr int kSlices = Config::kOutputSlices;

  __device__ void fetch_terms(OperandOrigin tile) {
    const auto [batch, row, column, step] = tile;
#pragma unroll 1
    for (int i = ptx::lane(); i < kGemmTileRows; i += kWarpThreads) {
      ptx::copy_async(&shared_.row_scales[paired_row(i)],
                      scale_of(job_.row_scale, job_.a, batch, row + i));
    }
#pragma unroll 1
    for (int i = ptx::lane(); i < Config::kTileColumns; i += kWarpThreads) {
      ptx::copy_async(&shared_.column_terms[i].scale,
                      scale_of(job_.column_scale, job_.b, batch, column + i));
    }
    // Only the first split of K adds the bias.
    const int columns = step == 0 ? static_cast<int>(job_.bias.shape.columns) : 0;
    visit_float(job_.bias.dtype, [&]<typename Bias>(Bias) {
      constexpr int kColumnsPerLane = Config::kTileColumns / kWarpThreads;
      Bias biases[kColumnsPerLane] = {};
#pragma unroll
      for (int i = 0; i < kColumnsPerLane; ++i) {
        const int own = tile.column + i * kWarpThreads + ptx::lane();
        if (own < columns) biases[i] = *job_.bias.template at<const Bias>(0, 0, own);
      }
#pragma unroll
      for (int i = 0; i < kColumnsPerLane; ++i) {
        shared_.column_terms[i * kWarpThreads + ptx::lane()].bias = to_float(biases[i]);
      }
    });
  }

  __device__ static void wait_for_slices_to_leave() {
    if (ptx::elect_one()) ptx::wait_for_stores_to_read();
    __syncwarp();
  }

  /// Lets the consumers fill the slices, and returns when they have.
  __device__ void collect_slices() {
    auto& ring = shared_.output_ring;
    wait_for_slices_to_leave();
    // Two arrivals a lane: for its own accesses, and for its copies.
    ring.full[0].arrive();
    ring.full[0].arrive_after_copies();
    ring.wait_until_released({});
    ptx::fence_for_tma();
  }

  __device__ void send(const std::uint8_t* slice, ptx::BoxOrigin at) const {
    if (!parameters_.stores_by_tma) {
      visit_float(job_.out.dtype, [&]<typename Out>(Out) { send_unaligned<Out>(slice, at); });
    } else if (ptx::elect_one()) {
      if (job_.adds_to_out) {
        ptx::add_box(parameters_.out_map, at, slice);
      } else {
        ptx::store_box(parameters_.out_map, at, slice);
      }
      ptx::commit_stores();
    }
  }

  /// For rows that TMA can't address. Lanes write neighbouring elements, so the stores coalesce.
  template <typename Out>
  __device__ void send_unaligned(const std::uint8_t* slice, ptx::BoxOrigin at) const {
    const View& out = job_.out;
    const int rows = min(int{kGemmTileRows}, static_cast<int>(out.shape.rows) - at.row);
    const int columns =
        min(kSwizzleRowBytes / int{sizeof(Out)}, static_cast<int>(out.shape.columns) - at.column);
#pragma unroll 1
    for (int column = ptx::lane(); column < columns; column += kWarpThreads) {
      Out* to = out.at<Out>(at.batch, at.row, 0) + at.column + column;
      const auto value = [&](int row) {
        return *reinterpret_cast<const Out*>(slice + swizzled_offset(row, column * sizeof(Out)));
      };
      if (job_.adds_to_out) {
#pragma unroll 1
        for (int row = 0; row < rows; ++row, to += out.strides.row) ptx::add_to(to, value(row));
      } else {
#pragma unroll 8
        for (int row = 0; row < rows; ++row, to += out.strides.row) *to = value(row);
      }
    }
    __syncwarp();
  }

  const Parameters& parameters_;
  const GemmJob& job_;
  SharedMemory<Config>& shared_;
};

}  // namespace octavo::cuda::gemm
