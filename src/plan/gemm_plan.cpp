#include "plan/gemm_plan.h"

#include <algorithm>
#include <limits>

#include "plan/layout.h"

namespace octavo {
namespace {

// A multiprocessor's tensor cores do 4096 FP8 multiply-adds a clock.
constexpr double kStepClocksPerColumn = kGemmTileRows * kGemmStepLength / 4096.0;
// A warpgroup waits for its own half of a step, and then this long until it starts the next.
constexpr double kTurnaroundClocks = 330;
constexpr double kEpilogueClocksPerColumn = 6;
constexpr double kTileOverheadClocks = 400;
constexpr double kClusterLaunchClocks = 600;
// What the L2 cache delivers to the whole GPU, and at most to one multiprocessor.
constexpr double kL2BytesPerClock = 6400;
constexpr double kL2BytesPerClockEach = 60;
// A wave of the widest tiles is then about square, which needs the fewest operand rows.
constexpr int kBandColumns = 2048;

/// As DenseTileOrder counts them, but for any size that the cost model is asked about.
std::int64_t tickets(Shape out, const GemmPlan& plan) {
  return out.batches * ceil_div(out.rows, std::int64_t{kGemmTileRows} * plan.cluster_size) *
         ceil_div(out.columns, plan.tile_columns);
}

}  // namespace

double predict_gemm_clocks(Shape out, std::int64_t k, const GemmPlan& plan) {
  const double columns = plan.tile_columns;
  const double step_bytes = (kGemmTileRows + columns / plan.cluster_size) * kGemmStepLength;
  const double bytes_per_clock =
      std::min(kL2BytesPerClockEach, kL2BytesPerClock / (plan.clusters * plan.cluster_size));
  const double tensor_clocks = kStepClocksPerColumn * columns;
  const double pieces = ceil_div(plan.tile_columns, kTileLength);
  const double step = std::max({tensor_clocks, tensor_clocks / 2 + pieces * kTurnaroundClocks,
                                step_bytes / bytes_per_clock});
  const double tile = static_cast<double>(ceil_div(k, kGemmStepLength)) * step +
                      kEpilogueClocksPerColumn * columns + kTileOverheadClocks;
  const auto waves = static_cast<double>(ceil_div(tickets(out, plan), plan.clusters));
  return waves * tile + (plan.cluster_size > 1 ? kClusterLaunchClocks : 0);
}

GemmPlan plan_gemm(Shape out, std::int64_t k, int multiprocessors) {
  GemmPlan best;
  double best_clocks = std::numeric_limits<double>::infinity();
  for (const int tile_columns : {256, 128, 64}) {
    for (const int cluster_size : {2, 1}) {
      if (cluster_size > multiprocessors) continue;
      GemmPlan plan{tile_columns, cluster_size, kBandColumns / tile_columns};
      plan.clusters = static_cast<int>(
          std::min<std::int64_t>(tickets(out, plan), multiprocessors / cluster_size));
      const double clocks = predict_gemm_clocks(out, k, plan);
      if (clocks < best_clocks) {
        best = plan;
        best_clocks = clocks;
      }
    }
  }
  return best;
}

}  // namespace octavo
