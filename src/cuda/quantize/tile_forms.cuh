// Makes up to two FP8 forms and the column sums of a tile that lies in registers.
//
// Threads take turns at two jobs, with a barrier between:
//
//   as one of a form's 128 lines                as a patch
//   1. fetch a fold
//   2.                                          find the amax of its eight lines
//   3. find a multiplier, write the scale
//   4.                                          convert and write
#pragma once

#include "cuda/quantize/tile_form.cuh"

namespace octavo::cuda {

struct FormOutput {
  bool exists = false;
  CastForm form;
  TileWriter writer;
};

template <bool ByRows, bool Folds, typename In>
__device__ void measure(Patch<In>& x, const FormOutput& output, FormMemory& shared) {
  if (!output.exists || output.form.source != ScaleSource::local) return;
  x.keep_packed();
  FoldedPatch<ByRows, Folds, In>(x, shared).measure(output.form.folds_powers_of_two, shared.amax);
}

template <bool ByRows, bool Folds, Fp8 Out, typename In>
__device__ void convert_and_write(Patch<In>& x, const FormOutput& output, Element tile,
                                  const FormMemory& shared, TileStaging& staging) {
  if (!output.exists) return;
  if (output.form.source == ScaleSource::given) {
    // Changing x can't affect the other form, where an infinity makes its whole group NaN anyway.
#pragma unroll
    for (Chunk<In>& row : x.rows) row.turn_infinities_to_nan();
  }
  x.keep_packed();
  output.writer.write(FoldedPatch<ByRows, Folds, In>(x, shared).template convert<Out>(shared), tile,
                      staging);
}

struct TileFormsMemory {
  FormMemory rows;
  FormMemory columns;
  ColumnSums sums;
  TileStaging staging;
};

/// A tile's forms by rows and by columns. Each combines other registers, so has its own code.
struct TileForms {
  FormOutput by_rows;
  FormOutput by_columns;
  float* tile_column_sums;
  float column_sum_gain;

  TileForms(const CastForms& forms, float* sums, float sum_gain = 1)
      : tile_column_sums(sums), column_sum_gain(sum_gain) {
    for (const CastForm& form : forms) {
      // A second form by tensor or block takes the columns' slot, as one scale suits both ways.
      const bool takes_rows = lines_are_rows(form.granularity) && !by_rows.exists;
      // Use a reference: GCC 12 builds a temporary assigned to a conditional in one arm only.
      FormOutput& output = takes_rows ? by_rows : by_columns;
      output = {true, form, TileWriter(form.codes)};
    }
  }

  /// The thread's fold for `make`. It is fetched early, so that other work can hide the latency.
  __device__ float fetch_fold(const TilePlace& tile) const {
    if (has_row()) return fold_of(by_rows.form, true, tile, own_line());
    return has_column() ? fold_of(by_columns.form, false, tile, own_line()) : 1.0F;
  }

  /// A barrier must stand between two uses of `shared`.
  template <Fp8 Out, typename In>
  __device__ void make(Patch<In>& x, float fold, Shape shape, const TilePlace& tile,
                       TileFormsMemory& shared) const {
    const int line = own_line();
    (threadIdx.x < kTileLength ? shared.rows : shared.columns).folds[line] = fold;
    __syncthreads();

    measure<true, true>(x, by_rows, shared.rows);
    measure<false, true>(x, by_columns, shared.columns);
    if (tile_column_sums != nullptr) shared.sums.add(x);
    __syncthreads();

    if (has_row()) find_multiplier(by_rows.form, true, tile, line, shared.rows);
    if (has_column()) find_multiplier(by_columns.form, false, tile, line, shared.columns);
    if (tile_column_sums != nullptr && threadIdx.x < kTileLength) {
      shared.sums.write(tile_column_sums, shape, tile.written, line, column_sum_gain);
    }
    __syncthreads();

    convert_and_write<true, true, Out>(x, by_rows, tile.written, shared.rows, shared.staging);
    if (by_rows.writer.uses_staging()) __syncthreads();
    convert_and_write<false, true, Out>(x, by_columns, tile.written, shared.columns,
                                        shared.staging);
  }

 private:
  // Half of the threads stand for the rows, and half for the columns.
  static_assert(kTileThreads == 2 * kTileLength);
  __device__ static int own_line() { return static_cast<int>(threadIdx.x % kTileLength); }
  __device__ bool has_row() const { return threadIdx.x < kTileLength && by_rows.exists; }
  __device__ bool has_column() const { return threadIdx.x >= kTileLength && by_columns.exists; }
};

}  // namespace octavo::cuda
