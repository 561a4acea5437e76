// A sparse matrix in a device's memory.
#pragma once

#include <string_view>

#include "harness/compare.h"
#include "harness/random.h"
#include "harness/sparse_reference.h"
#include "plan/sparse_matrix.h"

namespace octavo::test {

Nibbles draw_nibbles(Shape dense, Random& random);

/// Two elements of each four of `codes`, picked at random.
SparseArray prune_at_random(const Array& codes, const Array& scales, Random& random);

class MetadataTensor {
 public:
  /// An output, between guards.
  MetadataTensor(DeviceKind device, Shape dense);
  /// An input.
  MetadataTensor(DeviceKind device, const Nibbles& nibbles);

  Metadata metadata() const;

  /// A failure names the batch, the row and the group of four.
  Verdict holds(std::string_view name, const Nibbles& wanted) const;
  Verdict is_unwritten(std::string_view name) const;

 private:
  Tensor bytes_;  ///< [steps, stacked rows, 32]
};

struct SparseTensor {
  /// An output, between guards.
  static SparseTensor poisoned(DeviceKind device, Shape shape, const Layout& scale_layout);
  /// An input. Guards let a job read past the end of the last row of codes.
  static SparseTensor of(DeviceKind device, const SparseArray& array, const Layout& code_layout,
                         const Layout& scale_layout);

  SparseMatrix matrix() const {
    return {shape, kept.codes.view(), metadata.metadata(), ScaleMap::of(kept.view())};
  }

  Shape shape;
  QuantizedTensor kept;
  MetadataTensor metadata;
};

/// The metadata first, because a wrong choice makes its codes wrong too.
Verdict has_bits(std::string_view name, const SparseTensor& tensor, const SparseArray& wanted);

}  // namespace octavo::test
