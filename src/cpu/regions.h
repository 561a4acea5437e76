// Cuts a stack of matrices into rectangles, and shares them out among threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "octavo/quantized.h"
#include "plan/layout.h"

namespace octavo::cpu {

/// A rectangle of one matrix.
struct Region {
  std::int64_t batch;
  std::int64_t row;
  std::int64_t column;
  std::int64_t rows;
  std::int64_t columns;
};

inline View slice(const View& view, const Region& region) {
  const std::int64_t offset = region.batch * view.strides.batch + region.row * view.strides.row +
                              region.column * view.strides.column;
  return {static_cast<std::byte*>(view.data) + offset * element_bytes(view.dtype),
          view.dtype,
          {1, region.rows, region.columns},
          view.strides};
}

/// Regions of one size, but for those at the edges, numbered in row-major order.
struct Grid {
  Shape shape;
  std::int64_t region_rows = kTileLength;
  std::int64_t region_columns = kTileLength;

  std::int64_t down() const { return ceil_div(shape.rows, region_rows); }
  std::int64_t across() const { return ceil_div(shape.columns, region_columns); }
  std::int64_t size() const { return shape.batches * down() * across(); }

  Region operator[](std::int64_t index) const {
    const std::int64_t row = index / across() % down() * region_rows;
    const std::int64_t column = index % across() * region_columns;
    return {index / across() / down(), row, column, std::min(region_rows, shape.rows - row),
            std::min(region_columns, shape.columns - column)};
  }
};

/// Casting fewer elements than this takes about as long as waking the other threads.
inline constexpr std::int64_t kMinSharedElements = 1 << 16;

/// Use all threads or one, because OpenMP may end and restart threads when a team changes its size.
inline int workers_for(std::int64_t elements, int threads) {
  return elements < kMinSharedElements ? 1 : threads;
}

/// A worker takes neighbouring regions in one draw, which helps its prefetcher. Several draws for
/// each worker balance the load.
inline constexpr int kDrawsPerWorker = 16;

/// Calls `body(region, worker)` for each region. Calls with the same `worker`, which is less than
/// `workers`, never overlap. `body` must not throw.
template <typename Body>
void share_regions(const Grid& grid, int workers, const Body& body,
                   int draws_per_worker = kDrawsPerWorker) {
  const std::int64_t count = grid.size();
  if (workers == 1 || count == 1) {
    for (std::int64_t index = 0; index < count; ++index) body(grid[index], 0);
    return;
  }
  const std::int64_t draw = ceil_div(count, std::int64_t{workers} * draws_per_worker);
  std::atomic<std::int64_t> next = 0;
#pragma omp parallel for num_threads(workers) schedule(static, 1)
  for (int worker = 0; worker < workers; ++worker) {
    for (std::int64_t first = 0; (first = next.fetch_add(draw)) < count;) {
      const std::int64_t end = std::min(first + draw, count);
      for (std::int64_t index = first; index < end; ++index) body(grid[index], worker);
    }
  }
}

/// Calls `body(region)` for each region of a job whose work is in proportion to its elements.
template <typename Body>
void for_each_region(const Grid& grid, int threads, const Body& body) {
  share_regions(grid, workers_for(grid.shape.elements(), threads),
                [&](const Region& region, int) { body(region); });
}

}  // namespace octavo::cpu
