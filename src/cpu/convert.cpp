#include "cpu/jobs.h"
#include "cpu/runs.h"
#include "plan/convert_job.h"

namespace octavo::cpu {

void convert(const ConvertJob& job, const Machine& machine) {
  const float factor = job.factor();
  for_each_region({job.from.shape, 1, kRunLength}, machine.threads, [&](const Region& run) {
    Run values = load_run(machine.kernels, job.from, run);
    drop_out(job.dropout, run, values.data());
    for (int i = 0; i < run.columns; ++i) values[i] *= factor;
    store_row(machine.kernels, values.data(), slice(job.to, run), 0);
  });
}

}  // namespace octavo::cpu
