#include "cpu/jobs.h"
#include "cpu/regions.h"
#include "cpu/strided.h"

namespace octavo::cpu {

void copy_codes(const View& from, const View& to, const Machine& machine) {
  for_each_region({to.shape}, machine.threads, [&](const Region& tile) {
    move_codes(machine.kernels, slice(from, tile), slice(to, tile));
  });
}

}  // namespace octavo::cpu
