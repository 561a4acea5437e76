// The forms that nearly every backward pass makes of a bfloat16 tile: row tiles for dX, and
// transposed column tiles for dW, if there is one.
//
// The general steps of tile_forms.cuh take too many instructions to keep up with memory. These give
// the same bits in two thirds as many: they choose almost nothing at run time, keep amaxes
// packed, and unpack each element once for both forms.
#pragma once

#include <utility>

#include "cuda/quantize/tile_forms.cuh"

namespace octavo::cuda {

/// Takes the place of TileForms in a kernel, for the jobs that it `suits`.
class GradientForms {
 public:
  static bool suits(DType input, const CastForms& forms, const float* column_sums) {
    return input == DType::bfloat16 && column_sums == nullptr && !forms.empty() &&
           has_local_row_tiles(forms[0]) &&
           (forms.size() == 1 || has_local_row_tiles(forms[1].transposed()));
  }

  GradientForms() = default;

  explicit GradientForms(const CastForms& forms)
      : row_writer_(forms[0].codes), has_columns_(forms.size() > 1) {
    lines_[0] = Lines(forms[0]);
    if (!has_columns_) return;
    lines_[1] = Lines(forms[1].transposed());
    column_writer_ = TileWriter(forms[1].codes.transposed());
  }

  __device__ float fetch_fold(const TilePlace& tile) const {
    const Lines& lines = lines_[own_form()];
    const bool of_rows = own_form() == 0;
    const int place = static_cast<int>(of_rows ? tile.read.column : tile.read.row) + own_line();
    const int end = of_rows ? lines.length : static_cast<int>(tile.rows_end);
    if (lines.folds == nullptr || place >= end) return 1.0F;
    return lines.folds[offset(static_cast<int>(tile.group), lines.fold_group_stride, place,
                              lines.fold_stride)];
  }

  template <Fp8 Out>
  __device__ void make(Patch<BFloat16>& x, float fold, Shape /*shape*/, const TilePlace& tile,
                       TileFormsMemory& shared) const {
    static_assert(std::is_same_v<Out, E4M3>);
    (own_form() == 0 ? shared.rows : shared.columns).folds[own_line()] = fold;
    __syncthreads();

    x.keep_packed();
    FoldedPatch<true, true, BFloat16>(x, shared.rows).measure_packed(shared.rows.amax);
    if (has_columns_) {
      FoldedPatch<false, true, BFloat16>(x, shared.columns).measure_packed(shared.columns.amax);
    }
    __syncthreads();

    if (own_form() == 0) {
      lines_[0].find_multiplier(tile.written, shared.rows);
    } else {
      lines_[1].find_multiplier(tile.written.transposed(), shared.columns);
    }
    __syncthreads();

    x.keep_packed();
    if (!has_columns_) {
      const CodePatch codes =
          FoldedPatch<true, true, BFloat16>(x, shared.rows).convert<E4M3>(shared.rows);
      return row_writer_.write_directly(codes, tile.written);
    }
    const auto [codes, transposed] = convert_both(x, shared);
    row_writer_.write_directly(codes, tile.written);
    column_writer_.write_staged(transposed, tile.written.transposed(), shared.staging);
  }

 private:
  /// A form's scales and folds, with its lines as rows. In 32 bits, an index is one instruction.
  struct Lines {
    int count = 0;
    int length = 0;
    float* scales = nullptr;
    int scale_line_stride = 0;
    int scale_tile_stride = 0;
    const float* folds = nullptr;
    int fold_group_stride = 0;
    int fold_stride = 0;
    ScaleRule rule;

    Lines() = default;
    explicit Lines(const CastForm& form)
        : count(static_cast<int>(form.codes.shape.rows)),
          length(static_cast<int>(form.codes.shape.columns)),
          scales(form.scales.data),
          scale_line_stride(static_cast<int>(form.scales.strides.row)),
          scale_tile_stride(static_cast<int>(form.scales.strides.column)),
          folds(form.fold.data),
          fold_group_stride(static_cast<int>(form.fold.strides.batch)),
          fold_stride(static_cast<int>(form.fold.strides.column)),
          rule(form.rule) {}

    __device__ void find_multiplier(Element tile, FormMemory& shared) const {
      const int line = static_cast<int>(tile.row) + own_line();
      if (line >= count) return;
      const Scaling scaling = rule(shared.amax.largest_packed(own_line()));
      shared.multipliers[own_line()] = scaling.multiplier;
      const int along = static_cast<int>(tile.column) >> kTileShift;
      scales[offset(line, scale_line_stride, along, scale_tile_stride)] = scaling.scale;
    }
  };

  struct Codes {
    CodePatch of_rows;
    CodePatch of_columns;  ///< transposed
  };

  static bool has_local_row_tiles(const CastForm& form) {
    const View& codes = form.codes;
    const auto fit_int = [](auto... numbers) { return (std::in_range<int>(numbers) && ...); };
    return form.granularity == Granularity::row_tile && form.source == ScaleSource::local &&
           form.folds_powers_of_two && codes.dtype == DType::e4m3 && codes.shape.batches == 1 &&
           is_row_major(codes) &&
           fit_int(codes.shape.rows + kTileLength, codes.shape.columns + kTileLength,
                   form.scales.strides.row, form.scales.strides.column, form.fold.strides.batch,
                   form.fold.strides.column);
  }

  // Half of the threads stand for the rows, and half for the columns.
  __device__ static int own_form() { return static_cast<int>(threadIdx.x / kTileLength); }
  __device__ static int own_line() { return static_cast<int>(threadIdx.x % kTileLength); }

  __device__ static std::int64_t offset(int a, int a_stride, int b, int b_stride) {
    return std::int64_t{a} * a_stride + std::int64_t{b} * b_stride;
  }

  /// Converts squares of 4 x 4. Each of their rows and columns is a word of codes, so no bytes have
  /// to be shuffled.
  __device__ static Codes convert_both(const Patch<BFloat16>& x, const TileFormsMemory& shared) {
    constexpr int kSide = Chunk<E4M3>::kPerWord;
    const auto [down, across] = PatchIndex::own();
    Codes codes;
#pragma unroll
    for (int square = 0; square < 4; ++square) {
      const int top = square / 2 * kSide;
      const int left = square % 2 * kSide;
      const auto row_multipliers = shared.rows.multipliers.patches[down].four(top);
      const auto column_folds = shared.rows.folds.patches[across].four(left);
      const auto column_multipliers = shared.columns.multipliers.patches[across].four(left);
      const auto row_folds = shared.columns.folds.patches[down].four(top);
#pragma unroll
      for (int line = 0; line < kSide; ++line) {
        codes.of_rows.rows[top + line].words[left / kSide] = four_codes([&](int i) {
          return x.rows[top + line][left + i] * column_folds[i] * row_multipliers[line];
        });
        codes.of_columns.rows[left + line].words[top / kSide] = four_codes([&](int i) {
          return x.rows[top + i][left + line] * row_folds[i] * column_multipliers[line];
        });
      }
    }
    return codes;
  }

  template <typename Value>
  __device__ static std::uint32_t four_codes(const Value& value) {
    return ptx::join(ptx::pack_pair<E4M3>(value(0), value(1)),
                     ptx::pack_pair<E4M3>(value(2), value(3)));
  }

  Lines lines_[2];
  TileWriter row_writer_;
  TileWriter column_writer_;  ///< of the transposed codes
  bool has_columns_ = false;
};

}  // namespace octavo::cuda
