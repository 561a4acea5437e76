#pragma once

#include <cstdint>

#include "plan/gemm_job.h"

namespace octavo {

/// What narrows the choice of a plan.
struct GemmKind {
  Ragged ragged = Ragged::none;
  bool is_sparse = false;
  bool has_step_scales = false;
  bool finishes = false;
};

/// The plan with the least predicted time for an output that isn't empty.
GemmPlan plan_gemm(Shape out, std::int64_t k, int multiprocessors, GemmKind kind = {});

/// The same for a job. Its groups are taken for a stack of equal matrices.
GemmPlan plan_gemm(const GemmJob& job, int multiprocessors);

/// The multiprocessor clocks from the first load to the last store.
double predict_gemm_clocks(Shape out, std::int64_t k, const GemmPlan& plan, bool is_sparse = false);

}  // namespace octavo
