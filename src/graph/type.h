// A tensor's dtype, shape and strides, which may be symbolic.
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

/// A type as text, such as "e4m3[s0, 4096]{1, s0}".
std::string text(const Type& type);

Length element_count(const Lengths& shape);

/// Row-major, without gaps.
Type contiguous(DType dtype, const Lengths& shape);

/// Row-major, with each row padded to 16 bytes, as Octavo allocates FP8.
Type with_aligned_rows(DType dtype, const Lengths& shape);

/// The layout of `matmul`'s result: with aligned rows if it is FP8, and otherwise without gaps.
Type layout_of_product(DType dtype, const Lengths& shape);

/// The same memory, with each matrix transposed.
Type with_last_axes_swapped(Type type);

/// Whether the last axis is contiguous, and the other strides are multiples of 16 bytes.
bool has_aligned_rows(const Type& type);

/// Whether some elements certainly share memory, at least for large symbols.
bool overlaps_itself(const Type& type);

/// Whether both have the same dtype and shape, and each element at the same offset.
bool lies_like(const Type& left, const Type& right);

/// The strides of a reshape that needs no copy, if there is one.
std::optional<Lengths> strides_of_view(const Type& type, const Lengths& shape);

/// The broadcast shape by PyTorch's rules, if the two are compatible.
std::optional<Lengths> broadcast_shapes(const Lengths& left, const Lengths& right);

/// The scale's shape as `Quantized` wants it, for data of rank 2 or more. Empty if no `Length` can
/// count the tiles.
std::optional<Lengths> shape_of_scale(const Lengths& data, Granularity granularity);

}  // namespace octavo::graph
