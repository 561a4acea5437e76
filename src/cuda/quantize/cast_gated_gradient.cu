// The backward pass of a gated product, fused into the tile cast. It reads three tiles and computes
// three. Those are cast from registers one at a time, while the others wait in shared memory.
#include "cuda/jobs.h"
#include "cuda/quantize/counter_reset.cuh"
#include "cuda/quantize/gate_gradient.cuh"
#include "cuda/quantize/gradient_forms.cuh"
#include "cuda/quantize/shared_tile.cuh"

namespace octavo::cuda {
namespace {

constexpr int kResults = 3;
/// Three inputs would leave L2 again before a block as far ahead as usual reads them.
constexpr std::uint32_t kGatedBlocksAhead = 48;

template <typename In>
struct SharedMemory {
  TileFormsMemory cast;
  SharedTile<In> tiles[kResults - 1];
  TileLines row_weights;

  /// Borrows the cast's reduction before the first cast. One of its own would leave no shared
  /// memory for a second block.
  __device__ LineReduction& row_weight_shares() { return cast.rows.amax; }
};

/// Makes any outputs of the three results.
class AnyResults {
 public:
  /// What `fetch` hands to `prepare` and to `cast`.
  struct Scales {};

  explicit AnyResults(const GatedGradientJob& job)
      : results_{Result(job.product), Result(job.gate_gradient), Result(job.up_gradient)} {}

  __device__ static Scales fetch(const TilePlace& /*tile*/) { return {}; }
  __device__ static void prepare(Scales /*scales*/, TileFormsMemory& /*shared*/) {}

  /// The product is in `x`, and the gradients are in shared memory.
  template <bool HasUp, bool Grouped, typename In>
  __device__ void cast(Patch<In>& x, Scales /*scales*/, Shape shape, const TilePlace& tile,
                       SharedMemory<In>& shared) const {
    float next_fold = results_[0].forms.fetch_fold(tile);
#pragma unroll 1
    for (int turn = 0;; ++turn) {
      const Result& result = results_[turn];
      const bool is_last = turn == (HasUp ? kResults - 1 : kResults - 2);
      const float fold = next_fold;
      if (!is_last) next_fold = results_[turn + 1].forms.fetch_fold(tile);
      if (!Grouped && result.values.data != nullptr) x.store(result.values, tile.read);
      result.forms.make<E4M3>(x, fold, shape, tile, shared.cast);
      if (is_last) return;
      x = shared.tiles[turn].get();
      __syncthreads();
    }
  }

 private:
  struct Result {
    TileForms forms;
    View values;

    explicit Result(const TileOutputs& outputs)
        : forms(outputs.forms, outputs.tile_column_sums), values(outputs.values) {}
  };

  Result results_[kResults];  ///< the product, the gate's gradient, the up projection's
};

/// Makes what a gated MLP without biases needs, in fewer instructions: GradientForms of the
/// gradients, and at most one form of the product, which has no fold.
class UsualResults {
 public:
  struct Scales {
    float gate_fold;
    float up_fold;
    float of_product;
  };

  static bool suits(const GatedGradientJob& job) {
    const auto has_gradient_forms = [&](const TileOutputs& outputs) {
      return GradientForms::suits(job.gradient.dtype, outputs.forms, outputs.tile_column_sums);
    };
    const TileOutputs& product = job.product;
    const CastForm& form = product.forms[0];
    return job.source.has_up() && has_gradient_forms(job.gate_gradient) &&
           has_gradient_forms(job.up_gradient) && product.tile_column_sums == nullptr &&
           (product.forms.empty() ||
            (product.forms.size() == 1 && !form.fold && lines_are_rows(form.granularity)));
  }

  explicit UsualResults(const GatedGradientJob& job)
      : product_(TileForms(job.product.forms, nullptr).by_rows),
        gradients_{GradientForms(job.gate_gradient.forms), GradientForms(job.up_gradient.forms)},
        values_{job.product.values, job.gate_gradient.values, job.up_gradient.values} {}

  /// Only starts loads, so that the tiles' loads can follow without a wait.
  __device__ Scales fetch(const TilePlace& tile) const {
    return {gradients_[0].fetch_fold(tile), gradients_[1].fetch_fold(tile),
            reads_product_scale() ? given_scale(product_.form, true, tile, product_line()) : 1.0F};
  }

  /// A barrier must follow.
  __device__ void prepare(Scales scales, TileFormsMemory& shared) const {
    if (reads_product_scale()) shared.rows.multipliers[product_line()] = 1.0F / scales.of_product;
  }

  template <bool HasUp, bool Grouped>
  __device__ void cast(Patch<BFloat16>& x, Scales scales, Shape shape, const TilePlace& tile,
                       SharedMemory<BFloat16>& shared) const {
    static_assert(HasUp);
    const auto store = [&](const View& values) {
      if (!Grouped && values.data != nullptr) x.store(values, tile.read);
    };
    store(values_[0]);
    FormMemory& of_product = shared.cast.rows;
    if (product_.exists && measures_product()) {
      // The row weights' shares were in this reduction.
      if (Grouped) __syncthreads();
      measure<true, false>(x, product_, of_product);
      __syncthreads();
      if (product_line() >= 0)
        find_multiplier(product_.form, true, tile, product_line(), of_product);
      __syncthreads();
    }
    convert_and_write<true, false, E4M3>(x, product_, tile.written, of_product,
                                         shared.cast.staging);
#pragma unroll 1
    for (int turn = 0; turn < kResults - 1; ++turn) {
      x = shared.tiles[turn].get();
      store(values_[turn + 1]);
      if (turn > 0) __syncthreads();
      gradients_[turn].make<E4M3>(x, turn == 0 ? scales.gate_fold : scales.up_fold, shape, tile,
                                  shared.cast);
    }
  }

 private:
  __device__ bool measures_product() const { return product_.form.source == ScaleSource::local; }

  /// The second half of the threads stands for the product's rows, and the first for their weights.
  __device__ static int product_line() { return static_cast<int>(threadIdx.x) - kTileLength; }

  __device__ bool reads_product_scale() const {
    return product_.exists && !measures_product() && product_line() >= 0;
  }

  FormOutput product_;
  GradientForms gradients_[kResults - 1];
  View values_[kResults];
};

template <typename Results>
struct Parameters {
  TiledView gate;
  TiledView up;
  TiledView gradient;
  Results results;
  Activation activation;
  CounterReset reset;
  TileWalk walk;
  const float* row_weights;
  float* row_weight_shares;
  const int* choice_of_row;
};

/// Replaces the gate in `x` with the product, and the two tiles in shared memory with the gradients
/// of gate and up.
template <typename In, Activation Kind, bool Weighted>
__device__ void differentiate(Patch<In>& x, SharedMemory<In>& shared) {
  const auto [down, across] = PatchIndex::own();
  // Each iteration shifts all of x by a row. More rows in one iteration would spill registers.
#pragma unroll 2
  for (int row = 0; row < kChunkLength; ++row) {
    const Chunk<In> up = shared.tiles[0].get(row);
    const Chunk<In> gradient = shared.tiles[1].get(row);
    const int line = down * kChunkLength + row;
    const float weight = Weighted ? shared.row_weights[line] : 1.0F;
    GateResults results[kChunkLength];
    float share = 0;
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) {
      results[i] = differentiate_gate<Kind>(x.rows[0][i], up[i], gradient[i], weight, share);
    }
    if constexpr (Weighted) shared.row_weight_shares().put_line(line, across, share);
    x.push_back(Chunk<In>::from([&](int i) { return results[i].product; }));
    shared.tiles[0].put(row, Chunk<In>::from([&](int i) { return results[i].gate_gradient; }));
    shared.tiles[1].put(row, Chunk<In>::from([&](int i) { return results[i].up_gradient; }));
  }
}

/// As `differentiate`, for an activation without an up projection.
template <typename In, Activation Kind>
__device__ void differentiate_ungated(Patch<In>& x, SharedMemory<In>& shared) {
#pragma unroll 2
  for (int row = 0; row < kChunkLength; ++row) {
    const Chunk<In> gradient = shared.tiles[1].get(row);
    Activated activated[kChunkLength];
#pragma unroll
    for (int i = 0; i < kChunkLength; ++i) activated[i] = activate<Kind>(x.rows[0][i]);
    const auto of_input = [&](int i) {
      return backpropagate<Kind>(gradient[i], activated[i].slope);
    };
    shared.tiles[0].put(row, Chunk<In>::from(of_input));
    x.push_back(Chunk<In>::from([&](int i) { return activated[i].value; }));
  }
}

/// The activation is a branch and not an instance, because it is a small part of the code.
template <typename In, bool HasUp, bool Grouped, typename Results = AnyResults>
__global__ void __launch_bounds__(kTileThreads, sizeof(In) == 2 ? 2 : 1)
    cast_gated_gradient_kernel(const __grid_constant__ Parameters<Results> parameters) {
  extern __shared__ __align__(16) std::uint8_t shared_bytes[];
  auto& shared = *reinterpret_cast<SharedMemory<In>*>(shared_bytes);
  const Shape shape = parameters.walk.shape();

  wait_for_earlier_kernels();
  const TilePlace tile = parameters.walk.template own<Grouped>();
  const TilePlace later = parameters.walk.template ahead<Grouped>(kGatedBlocksAhead);
  reset_counters(parameters.reset);
  if (Grouped && !tile.exists()) return;

  // Loads return in order, so the small ones go first, and none is used before all have started.
  const int line = static_cast<int>(threadIdx.x);
  const std::int64_t row = tile.read.row + line;
  const bool has_row = Grouped && line < kTileLength && row < tile.rows_end;
  const int choice =
      has_row && parameters.row_weight_shares != nullptr ? parameters.choice_of_row[row] : -1;
  const float row_weight = has_row ? parameters.row_weights[row] : 0.0F;
  const auto scales = parameters.results.fetch(tile);
  Patch<In> x = Patch<In>::template load<true>(tile.clip(parameters.gate), tile.read);
  if (HasUp) shared.tiles[0].start_loading(tile.clip(parameters.up), tile.read);
  shared.tiles[1].start_loading(tile.clip(parameters.gradient), tile.read);
  Patch<In>::prefetch(later.clip(parameters.gate), later.read);
  if (HasUp) Patch<In>::prefetch(later.clip(parameters.up), later.read);
  Patch<In>::prefetch(later.clip(parameters.gradient), later.read);

  if (Grouped && line < kTileLength) shared.row_weights[line] = row_weight;
  parameters.results.prepare(scales, shared.cast);
  __syncthreads();
  ptx::cp_async_wait_all();
  visit_activation(parameters.activation, [&]<Activation Kind>() {
    if constexpr (HasUp) {
      differentiate<In, Kind, Grouped>(x, shared);
    } else {
      differentiate_ungated<In, Kind>(x, shared);
    }
  });
  if constexpr (Grouped) {
    __syncthreads();
    if (choice >= 0) {
      parameters.row_weight_shares[tile.read.column / kTileLength * shape.rows + choice] =
          shared.row_weight_shares().sum(line);
    }
  }

  parameters.results.template cast<HasUp, Grouped>(x, scales, shape, tile, shared);
}

template <typename In, typename Results>
void launch_for(void (*kernel)(Parameters<Results>), const GatedGradientJob& job,
                cudaStream_t stream) {
  const Parameters<Results> parameters{TiledView(job.source.gate),
                                       TiledView(job.source.up),
                                       TiledView(job.gradient),
                                       Results(job),
                                       job.source.activation,
                                       job.reset,
                                       TileWalk(job.gradient.shape, job.groups),
                                       job.source.row_weights,
                                       job.row_weight_shares,
                                       job.choice_of_row};
  Grid grid = parameters.walk.grid();
  grid.shared_bytes = sizeof(SharedMemory<In>);
  launch(kernel, grid, stream, parameters);
}

}  // namespace

void cast_gated_gradient(const GatedGradientJob& job, cudaStream_t stream) {
  if (UsualResults::suits(job)) {
    return launch_for<BFloat16>(
        job.groups ? cast_gated_gradient_kernel<BFloat16, true, true, UsualResults>
                   : cast_gated_gradient_kernel<BFloat16, true, false, UsualResults>,
        job, stream);
  }
  visit_float(job.gradient.dtype, [&]<typename In>(In) {
    auto* const dense = job.source.has_up() ? cast_gated_gradient_kernel<In, true, false>
                                            : cast_gated_gradient_kernel<In, false, false>;
    launch_for<In>(job.groups ? cast_gated_gradient_kernel<In, true, true> : dense, job, stream);
  });
}

}  // namespace octavo::cuda
