// What is known of a tensor before it is computed.
#pragma once

#include <optional>
#include <string>

#include "graph/length.h"
#include "octavo/quantized.h"
#include "octavo/view.h"

namespace octavo::graph {

struct Type {
  DType dtype = DType::float32;
  Lengths shape;
  Lengths strides;  ///< in elements; that of an axis of length 1 means nothing

  int rank() const { return static_cast<int>(shape.size()); }
  bool operator==(const Type&) const = default;
};

/// Such as "e4m3[s0, 4096]{1, s0}".
std::string text(const Type& type);

Length element_count(const Lengths& shape);

/// Row-major, without gaps.
Type contiguous(DType dtype, const Lengths& shape);

/// Row-major, with each row padded to 16 bytes, as Octavo allocates FP8.
Type with_aligned_rows(DType dtype, const Lengths& shape);

/// As `matmul` writes a result: with aligned rows if it is FP8, and otherwise without gaps.
Type layout_of_product(DType dtype, const Lengths& shape);

/// The same memory, with each matrix transposed.
Type with_last_axes_swapped(Type type);

/// Whether the last axis is contiguous, and the other strides are multiples of 16 bytes.
bool has_aligned_rows(const Type& type);

/// Whether it is sure to have axes that step into one another, at least for large symbols.
bool overlaps_itself(const Type& type);

/// Whether both have one dtype and shape, and each element at the same place.
bool lies_like(const Type& left, const Type& right);

/// The strides under which the same memory has that shape, if there are any.
std::optional<Lengths> strides_of_view(const Type& type, const Lengths& shape);

/// As PyTorch broadcasts, if they can be.
std::optional<Lengths> broadcast_shapes(const Lengths& left, const Lengths& right);

/// As `Quantized` wants it, for data of rank 2 or more. Empty if no `Length` can count the tiles.
std::optional<Lengths> shape_of_scale(const Lengths& data, Granularity granularity);

}  // namespace octavo::graph
