// What a node can compute. A node's own type gives the shape and the dtype of its result.
//
// Only a cast to FP8 rounds by definition. In the wider dtypes a rewritten graph may be more exact
// than the original, as in any compiler that fuses.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "graph/shared_type.h"
#include "numerics/activation.h"
#include "octavo/quantized.h"

namespace octavo::graph {

/// An opaque node that the front end runs: an input, a reader of results, or both. No pass drops,
/// merges or changes one. It has any number of operands, which may be other such nodes without a
/// type.
struct Outside {
  std::string name;  ///< for reports, such as "aten.cat.default"
  /// The type that it expects of each operand. If this is empty, `Graph::add` fills it in.
  std::vector<SharedType> operand_types;
  /// Set for attention, or a product of another kind: it uses up FP8 operands, so its result isn't
  /// reported as FP8 that failed to reach a product.
  bool consumes_fp8 = false;
  bool operator==(const Outside&) const = default;
};

/// A number, as a tensor of rank 0.
struct Constant {
  double value = 0;
  bool operator==(const Constant&) const = default;
};

// Views: one operand, whose memory they share.

/// Axis i of the result is the operand's `axes[i]`.
struct Transpose {
  std::vector<int> axes;
  bool operator==(const Transpose&) const = default;
};

/// The elements in row-major order. Where the strides allow no view, a `Copy` must come first.
struct Reshape {
  bool operator==(const Reshape&) const = default;
};

struct Slice {
  int axis = 0;
  Length start;
  std::int64_t step = 1;
  bool operator==(const Slice&) const = default;
};

/// Stretches axes of length 1, and adds leading ones.
struct Broadcast {
  bool operator==(const Broadcast&) const = default;
};

// The operations below have memory of their own, laid out as their type says.

struct Copy {
  bool operator==(const Copy&) const = default;
};

/// A cast to FP8 doesn't saturate: past the range, e4m3 gives NaN and e5m2 an infinity.
struct Cast {
  bool operator==(const Cast&) const = default;
};

/// Two operands that broadcast, in any of the wider dtypes.
struct Arithmetic {
  // NOLINTNEXTLINE(readability-identifier-naming): the struct is their scope
  enum Kind : std::uint8_t { add, multiply, divide };
  Kind kind = add;
  bool operator==(const Arithmetic&) const = default;
};

/// NaN stays. A missing bound is an infinity.
struct Clamp {
  double low = 0;
  double high = 0;
  bool operator==(const Clamp&) const = default;
};

/// The first operand, but NaN where the second is infinite. It keeps a clamp from hiding that.
struct MarkInfinities {
  bool operator==(const MarkInfinities&) const = default;
};

struct Activate {
  Activation kind = Activation::relu;
  bool operator==(const Activate&) const = default;
};

struct Abs {
  bool operator==(const Abs&) const = default;
};

/// The largest of all elements, or NaN if there is one. Of rank 0.
struct Max {
  bool operator==(const Max&) const = default;
};

/// [M, K] times [K, N], or two stacks of rank 3 and one length, in a wider dtype.
struct Product {
  bool operator==(const Product&) const = default;
};

// Only passes create the operations below.

/// FP8 codes times any number of scales, each of the codes' rank. It is gone when the passes end.
struct Dequantize {
  /// For each scale and axis, how many neighbours share an entry. The last run may be shorter. An
  /// axis on which the scale has length 1 is one run, and has 0 here.
  std::vector<std::vector<std::int64_t>> runs;
  bool operator==(const Dequantize&) const = default;
};

/// One call of `matmul`: fp8(activation(a b + bias + residual) / out_scale).
///
/// The operands are a's codes, its scale, b's codes, its scale, and then those of bias, residual
/// and out_scale that it has. Shapes and dtypes are as `Quantized` and `matmul` want them; the
/// residual has the result's shape, and out_scale is float32 of rank 0. The kernel reads a and the
/// transpose of b as aligned rows, and writes the result row-major, with aligned rows if it is FP8.
/// Finite values saturate there. An infinity gets a NaN code, unless it saturates too.
struct ScaledProduct {
  Granularity a_granularity = Granularity::tensor;
  Granularity b_granularity = Granularity::tensor;
  bool has_bias = false;
  bool has_residual = false;
  std::optional<Activation> activation;
  bool has_out_scale = false;
  bool saturates_infinities = false;
  bool operator==(const ScaledProduct&) const = default;
};

/// The largest magnitude of its operand, a `ScaledProduct`, before out_scale. The same call finds
/// it, in float32 and of rank 0.
struct ProductAmax {
  bool operator==(const ProductAmax&) const = default;
};

using Operation = std::variant<Outside, Constant, Transpose, Reshape, Slice, Broadcast, Copy, Cast,
                               Arithmetic, Clamp, MarkInfinities, Activate, Abs, Max, Product,
                               Dequantize, ScaledProduct, ProductAmax>;

}  // namespace octavo::graph
