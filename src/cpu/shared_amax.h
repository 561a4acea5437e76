#pragma once

#include <atomic>

#include "numerics/host_device.h"

namespace octavo::cpu {

/// Raises the amax of a group that several threads share. A maximum is the same in any order.
inline void atomic_max(float& shared, float amax) {
  const std::atomic_ref<float> entry(shared);
  float seen = entry.load(std::memory_order_relaxed);
  while (bits_of(seen) < bits_of(amax) &&
         !entry.compare_exchange_weak(seen, amax, std::memory_order_relaxed)) {
  }
}

}  // namespace octavo::cpu
