// What is known of a tensor before it is computed.
#pragma once

#include <optional>

#include "graph/length.h"
#include "octavo/view.h"

namespace octavo::graph {

struct Type {
  DType dtype = DType::float32;
  Lengths shape;
  Lengths strides;  ///< in elements; that of an axis of length 1 means nothing

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const Type&) const = default;
};

Length element_count(const Lengths& shape);

/// Row-major, without gaps.
Type contiguous(DType dtype, const Lengths& shape);

/// Row-major, with each row padded to 16 bytes, as Octavo allocates FP8.
Type with_aligned_rows(DType dtype, const Lengths& shape);

/// Whether the last axis is contiguous, and the other strides are multiples of 16 bytes.
bool has_aligned_rows(const Type& type);

/// Whether both have one dtype and shape, and each element at the same place.
bool lies_like(const Type& left, const Type& right);

/// The strides under which the same memory has that shape, if there are any.
std::optional<Lengths> strides_of_view(const Type& type, const Lengths& shape);

/// As PyTorch broadcasts, if they can be.
std::optional<Lengths> broadcast_shapes(const Lengths& left, const Lengths& right);

}  // namespace octavo::graph
