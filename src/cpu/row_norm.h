// The arithmetic of a RowNorm. Its jobs all share it, so that they give the same bits.
#pragma once

#include "cpu/runs.h"
#include "plan/fused_jobs.h"

namespace octavo::cpu {

/// (x - mean) * inverse_rms, from the statistics as they were written.
Run standardized(const RowNorm& norm, const Region& run, const Kernels& kernels);
/// The weight plus its offset, at the run's columns.
Run weight_at(const RowNorm& norm, const Region& run, const Kernels& kernels);
Run normalized(const RowNorm& norm, const Region& run, const Kernels& kernels);

}  // namespace octavo::cpu
