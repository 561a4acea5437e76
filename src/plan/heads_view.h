#pragma once

#include <cstddef>
#include <cstdint>

#include "numerics/host_device.h"
#include "octavo/view.h"

namespace octavo {

/// Attention's q or k: [batches, tokens, heads, features], with any strides.
struct HeadsView {
  View first;  ///< head 0, as [batches, tokens, features]
  std::int64_t heads = 0;
  std::int64_t head_stride = 0;

  OCTAVO_HOST_DEVICE View head(std::int64_t index) const {
    View view = first;
    view.data =
        static_cast<std::byte*>(first.data) + index * head_stride * element_bytes(first.dtype);
    return view;
  }
};

}  // namespace octavo
