// Casts by lines that span tiles, from one read. The blocks of a strip find its amax together, and
// keep their tiles on the chip meanwhile.
//
// Memory stays busy only if the chip holds all that arrives during that wait. Registers alone hold
// too little, so a block keeps a second tile in shared memory.
#include <cstdint>

#include "cuda/jobs.h"
#include "cuda/ptx/counter.cuh"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/shared_tile.cuh"
#include "cuda/quantize/tile_form.cuh"
#include "cuda/runtime/architecture.cuh"

namespace octavo::cuda {
namespace {

struct Parameters {
  TiledView x;
  CastForm form;
  TileWriter writer;
  CounterReset reset;
  PairOrder order;
  std::uint32_t* counters;

  /// The block's first tile. The `asm` makes each use compute it again: holding it would spill.
  __device__ Element tile() const {
    std::uint32_t block = blockIdx.x;
    asm volatile("" : "+r"(block));
    return order.origin(block);
  }
};

template <typename In>
struct SharedMemory {
  FormMemory form;
  union {
    SharedTile<In> second;
    TileStaging staging[2];  ///< once both tiles are converted
  };
};

template <bool ByRows>
constexpr Element next_in_strip(Element tile) {
  return line_origin(tile, !ByRows, kTileLength);
}

/// Returns the block's first tile, and leaves its second in shared memory. Whole tiles of 16 bits
/// pass through there in turn, which is 5% faster than loading both at once. In float32, each
/// `cp.async` would use only half of the sectors that it reads.
template <bool ByRows, typename In>
__device__ Patch<In> load_pair(const Parameters& parameters, SharedTile<In>& second) {
  const TiledView& x = parameters.x;
  const Element next = next_in_strip<ByRows>(parameters.tile());
  if (sizeof(In) != 2 || !x.is_whole(next)) {
    second.put(Patch<In>::load(x, next));
    return Patch<In>::load(x, parameters.tile());
  }
  second.start_loading(x, parameters.tile());
  ptx::cp_async_wait_all();
  Patch<In> first = second.get();
  first.keep_packed();
  second.start_loading(x, next);
  ptx::cp_async_wait_all();
  return first;
}

/// Arrives at the strip's counter. Returns whether all its blocks have within about a millisecond.
__device__ bool wait_for_strip(const Parameters& parameters) {
  constexpr int kMaxPolls = 1024;
  constexpr int kPauseNanoseconds = 200;
  std::uint32_t* const counter = &parameters.counters[parameters.order.strip(blockIdx.x)];
  ptx::red_release_add(counter);
#pragma unroll 1
  for (int polls = 0; polls < kMaxPolls; ++polls) {
    if (ptx::ld_acquire(counter) == parameters.order.strip_blocks()) return true;
    __nanosleep(kPauseNanoseconds);
  }
  return false;
}

/// Finds the amax of the whole line that starts `at`, slowly.
template <bool ByRows, typename In>
__device__ void measure_alone(const View& x, Element at, const ScaleMap& amax) {
  const View lines = ByRows ? x : x.transposed();
  const In* element = lines.at<const In>(at.batch, ByRows ? at.row : at.column, 0);
  std::uint32_t largest = 0;
#pragma unroll 4
  for (int i = 0; i < static_cast<int>(lines.shape.columns); ++i, element += lines.strides.column) {
    largest = max(largest, magnitude_bits(to_float(*element)));
  }
  atomic_max(amax.at(at.batch, at.row, at.column), largest);
}

/// Returns when the amax of the block's lines is final. Blocks start in order, so the others are
/// normally a few microseconds behind. But other kernels may leave no room for them, so a block
/// that times out gets by without them.
template <bool ByRows, typename In>
__device__ void complete_amax(const Parameters& parameters) {
  if (parameters.order.strip_blocks() == 1) return;
  __syncthreads();
  if (__syncthreads_or(threadIdx.x == 0 && !wait_for_strip(parameters)) == 0) return;
  const Element at = line_origin(parameters.tile(), ByRows, static_cast<int>(threadIdx.x));
  if (threadIdx.x < kTileLength && is_inside(at, parameters.x.view.shape)) {
    measure_alone<ByRows, In>(parameters.x.view, at, parameters.form.amax);
  }
}

/// Only Hopper has shared memory for as many blocks as their registers allow.
template <typename In>
constexpr int kResidentBlocks = (sizeof(In) == 2 ? 4 : 2) / (kCompilesForHopper ? 1 : 2);

template <typename In, Fp8 Out, bool ByRows>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<In>)
    cast_strips_kernel(const __grid_constant__ Parameters parameters) {
  extern __shared__ __align__(16) std::uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<In>*>(shared_bytes);
  const CastForm& form = parameters.form;

  wait_for_earlier_kernels();
  Patch<In> first = load_pair<ByRows>(parameters, shared.second);
  reset_counters(parameters.reset);

  const auto larger_row = [&](int row) {
    return larger_magnitudes(first.rows[row], shared.second.get(row));
  };
  raise_line_amax(larger_row, parameters.tile(), parameters.x.view.shape,
                  ByRows ? Granularity::row : Granularity::column, form.amax, shared.form.amax);
  complete_amax<ByRows, In>(parameters);
  if (threadIdx.x < kTileLength) {
    find_multiplier(form, ByRows, TilePlace::ungrouped(parameters.tile(), parameters.x.view.shape),
                    static_cast<int>(threadIdx.x), shared.form);
  }
  __syncthreads();

  const auto convert = [&](const Patch<In>& x) {
    return FoldedPatch<ByRows, false, In>(x, shared.form).template convert<Out>(shared.form);
  };
  first.keep_packed();
  const CodePatch codes = convert(first);
  const CodePatch next_codes = convert(shared.second.get());
  if (parameters.writer.uses_staging()) __syncthreads();
  const Element tile = parameters.tile();
  parameters.writer.write(codes, tile, shared.staging[0]);
  parameters.writer.write(next_codes, next_in_strip<ByRows>(tile), shared.staging[1]);
}

}  // namespace

void cast_strips(const StripCastJob& job, cudaStream_t stream) {
  const Parameters parameters{TiledView(job.x), job.form,    TileWriter(job.form.codes),
                              job.reset,        job.order(), job.counters};
  visit_float(job.x.dtype, [&]<typename In>(In) {
    visit_fp8(job.form.codes.dtype, [&]<typename Out>(Out) {
      launch(lines_are_rows(job.form.granularity) ? cast_strips_kernel<In, Out, true>
                                                  : cast_strips_kernel<In, Out, false>,
             {.blocks = parameters.order.blocks(),
              .threads = kTileThreads,
              .shared_bytes = sizeof(SharedMemory<In>)},
             stream, parameters);
    });
  });
}

}  // namespace octavo::cuda
