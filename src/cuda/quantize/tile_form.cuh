// The steps that make one FP8 form of a tile.
//
// A line is a row or a column of the tile, whichever shares a scale. A form has one multiplier for
// each line, and may have a fold for each position along the lines. In some steps a thread works on
// its patch, and in others on one line or position.
#pragma once

#include "cuda/quantize/tile_amax.cuh"
#include "cuda/quantize/tile_walk.cuh"
#include "cuda/quantize/tile_writer.cuh"
#include "plan/cast_jobs.h"

namespace octavo::cuda {

struct FormMemory {
  TileLines folds;
  TileLines multipliers;
  LineReduction amax;
};

__device__ inline float fold_of(const CastForm& form, bool by_rows, const TilePlace& tile,
                                int position) {
  const Element at = line_origin(tile.read_scales(), !by_rows, position);
  if (!is_inside(at, tile.clip(form.codes.shape))) return 1.0F;
  return form.fold.value(at.batch, at.row, at.column);
}

/// A patch's elements times their folds, by their line and their position along it.
template <bool LinesAreRows, bool Folds, typename In>
class FoldedPatch {
 public:
  __device__ FoldedPatch(const Patch<In>& x, const FormMemory& shared) : x_(x) {
    if constexpr (Folds) folds_ = shared.folds.patches[place()];
  }

  /// The patch's index across the lines, and its index among the 16 patches along them.
  __device__ static int lines() {
    return LinesAreRows ? PatchIndex::own().down : PatchIndex::own().across;
  }
  __device__ static int place() {
    return LinesAreRows ? PatchIndex::own().across : PatchIndex::own().down;
  }

  __device__ void measure(bool folds_powers_of_two, LineReduction& shared) const {
    if constexpr (Folds && std::is_same_v<In, BFloat16>) {
      if (folds_powers_of_two) {
        return measure_lines<LinesAreRows>([&](int row) { return folded_pairs(row); }, shared);
      }
    }
    measure_lines<LinesAreRows>([&](int row) { return folded_row(row); }, shared);
  }

  /// For bfloat16 and folds that are powers of two. See `LineReduction::put_packed`.
  __device__ void measure_packed(LineReduction& shared) const {
    Chunk<In> largest = folded_pairs(0);
    if constexpr (LinesAreRows) {
      const auto larger = [](std::uint32_t a, std::uint32_t b) {
        return ptx::max_magnitudes<In>(a, b);
      };
      const auto of_row = [&](int row) {
        const Chunk<In> pairs = folded_pairs(row);
        return larger(larger(pairs.words[0], pairs.words[1]),
                      larger(pairs.words[2], pairs.words[3]));
      };
#pragma unroll
      for (int word = 0; word < Chunk<In>::kWords; ++word) {
        const std::uint32_t upper = of_row(2 * word);
        const std::uint32_t lower = of_row(2 * word + 1);
        largest.words[word] =
            larger(ptx::prmt(upper, lower, 0x5410), ptx::prmt(upper, lower, 0x7632));
      }
    } else {
#pragma unroll
      for (int row = 1; row < kChunkLength; ++row) {
        largest = larger_magnitudes(largest, folded_pairs(row));
      }
    }
    shared.put_packed(lines(), place(), largest);
  }

  template <Fp8 Out>
  __device__ CodePatch convert(const FormMemory& shared) const {
    const PatchLines multipliers = shared.multipliers.patches[lines()];
    CodePatch codes;
#pragma unroll
    for (int row = 0; row < kChunkLength; ++row) {
      const Chunk<Out> chunk = Chunk<Out>::from([&](int column) {
        return LinesAreRows ? at(row, column) * multipliers[row]
                            : at(column, row) * multipliers[column];
      });
      codes.rows[row] = {{chunk.words[0], chunk.words[1]}};
    }
    return codes;
  }

 private:
  __device__ float fold_at(int row, int column) const {
    return folds_[LinesAreRows ? column : row];
  }

  __device__ auto folded_row(int row) const {
    if constexpr (Folds) {
      return Chunk<float>::from(
          [&](int column) { return x_.rows[row][column] * fold_at(row, column); });
    } else {
      return x_.rows[row];
    }
  }

  /// Folds two values at a time, in bfloat16. A product with a power of two is as exact there as in
  /// float32, down to where the rule's floor takes over.
  __device__ Chunk<In> folded_pairs(int row) const {
    Chunk<In> products = Chunk<In>::from([&](int column) { return fold_at(row, column); });
#pragma unroll
    for (int i = 0; i < Chunk<In>::kWords; ++i) {
      products.words[i] = ptx::multiply_pairs(products.words[i], x_.rows[row].words[i]);
    }
    return products;
  }

  __device__ float at(int line, int position) const {
    const float value = LinesAreRows ? x_.rows[line][position] : x_.rows[position][line];
    return Folds ? value * folds_[position] : value;
  }

  const Patch<In>& x_;
  PatchLines folds_;
};

/// Many lines and tiles may share a scale. The one that holds its group's first element writes it.
constexpr bool starts_group(Element at, Granularity granularity) {
  if (granularity == Granularity::row_tile || granularity == Granularity::column_tile) return true;
  if (granularity == Granularity::row) return at.column == 0;
  if (granularity == Granularity::column) return at.row == 0;
  if (granularity == Granularity::block) return (at.row | at.column) % kTileLength == 0;
  return at.batch == 0 && at.row == 0 && at.column == 0;
}

/// A line's given scale. Outside the tile it is infinite, so that the multiplier is zero.
__device__ inline float given_scale(const CastForm& form, bool by_rows, const TilePlace& tile,
                                    int line) {
  const Element at = line_origin(tile.read_scales(), by_rows, line);
  if (!is_inside(at, tile.clip(form.codes.shape))) return float_from_bits(kInfinityBits);
  return *form.scales.at(at.batch, at.row, at.column);
}

/// Finds one line's multiplier, and writes its scale. Whole warps must call this, for a local form
/// after `measure`.
__device__ inline void find_multiplier(const CastForm& form, bool by_rows, const TilePlace& tile,
                                       int line, FormMemory& shared) {
  if (form.source == ScaleSource::given) {
    shared.multipliers[line] = 1.0F / given_scale(form, by_rows, tile, line);
    return;
  }
  float amax = 0;
  if (form.source == ScaleSource::local) {
    amax = form.granularity == Granularity::block ? shared.amax.largest_of_tile()
                                                  : shared.amax.largest(line);
  }
  const Element at = line_origin(tile.written, by_rows, line);
  float multiplier = 0;
  if (is_inside(at, form.codes.shape)) {
    // Bypass the L1 cache: other blocks of this kernel may have raised the amax.
    if (form.source == ScaleSource::amax) amax = __ldcg(form.amax.at(at.batch, at.row, at.column));
    const Scaling scaling = form.rule(amax);
    if (starts_group(at, form.granularity)) {
      *form.scales.at(at.batch, at.row, at.column) = scaling.scale;
    }
    multiplier = scaling.multiplier;
  }
  shared.multipliers[line] = multiplier;
}

}  // namespace octavo::cuda
