// A step of AdamW, a tile at a time.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/jobs.h"
#include "cpu/kernels/adamw_tile.h"
#include "cpu/strided.h"
#include "plan/adamw_job.h"

namespace octavo::cpu {
namespace {

/// The tiles that a thread takes at least.
constexpr int kTilesPerRegion = 32;

View part_of(const AdamWTensor::Matrix& matrix, const RowTile& tile) {
  const View whole{matrix.data, matrix.dtype, {}, {0, matrix.row_stride, matrix.column_stride}};
  return slice(whole, {0, tile.row, tile.column, 1, tile.length});
}

void load(const Kernels& kernels, const View& part, AdamWTile::Values& values) {
  load_row(kernels, part, 0, values.data());
  std::fill(values.begin() + part.shape.columns, values.end(), 0.0F);
}

template <typename T>
void store(const AdamWTile::Words& words, View part) {
  for (int i = 0; i < part.shape.columns; ++i)
    *part.at<T>(0, 0, i) = from_leading_bits<T>(words[i]);
}

void step_with_codes(const Kernels& kernels, const AdamWTensor& tensor, std::uint32_t index) {
  const RowTile place = tensor.tile(index);
  const auto codes_of = [&](void* moment) {
    return View::contiguous(static_cast<E4M3*>(moment) + tensor.offset(place.row, place.column),
                            DType::e4m3, {1, 1, place.length});
  };
  const View weights = part_of(tensor.weight, place);
  const View firsts = codes_of(tensor.first);
  const View roots = codes_of(tensor.second);

  AdamWTile tile;
  tile.coefficients = *tensor.coefficients;
  tile.weight_dtype = weights.dtype;
  tile.first_word = tile.coefficients.random.first_word(tensor.whole_tile(place.row, place.column));
  tile.scales = {tensor.first_scales[index], tensor.root_scales[index]};
  load(kernels, weights, tile.weights);
  load(kernels, part_of(tensor.gradient, place), tile.gradients);
  load(kernels, firsts, tile.firsts);
  load(kernels, roots, tile.roots);

  kernels.step_adamw(tile);

  visit_float(weights.dtype, [&]<typename T>(T) { store<T>(tile.weight_words, weights); });
  store<E4M3>(tile.first_words, firsts);
  store<E4M3>(tile.root_words, roots);
  tensor.first_scales[index] = tile.scales.first;
  tensor.root_scales[index] = tile.scales.root;
}

void step_tile(const Kernels& kernels, const AdamWTensor& tensor, std::uint32_t index) {
  if (tensor.has_codes()) return step_with_codes(kernels, tensor, index);
  const RowTile tile = tensor.tile(index);
  for (int i = 0; i < tile.length; ++i) {
    step_with_float_moments(tensor, *tensor.coefficients, tile.row, tile.column + i);
  }
}

}  // namespace

void step_adamw(const AdamWJob& job, const Machine& machine) {
  for (const StepCounter& counter : job.counters) counter.count(job.scaling);
  for (const AdamWTensor& tensor : job.tensors) {
    if (tensor.coefficients->is_skipped) continue;
    const Grid tiles{{1, tensor.tiles, kTileLength}, kTilesPerRegion};
    for_each_region(tiles, machine.threads, [&](const Region& region) {
      for (std::int64_t index = region.row; index < region.row + region.rows; ++index) {
        step_tile(machine.kernels, tensor, static_cast<std::uint32_t>(index));
      }
    });
  }
}

}  // namespace octavo::cpu
