// Comparisons of a tensor with its expectation. Each also fails on a write between its elements.
//
// A failure gives the count of wrong elements, the box around them, and the first few.
#pragma once

#include <gtest/gtest.h>

#include <limits>
#include <string_view>

#include "harness/tensor.h"

namespace octavo::test {

using Verdict = testing::AssertionResult;

Verdict has_bits(std::string_view name, const Tensor& tensor, const Array& wanted);

/// The scales first, because a wrong one makes its codes wrong too.
Verdict has_bits(std::string_view name, const QuantizedTensor& tensor,
                 const QuantizedArray& wanted);

/// Stands for an element that must still be poison.
inline constexpr double kUnwritten = std::numeric_limits<double>::lowest();

/// Each element is what some number within its bound of `wanted` rounds to. A NaN passes only where
/// one is wanted, and poison only for kUnwritten.
Verdict has_values(std::string_view name, const Tensor& tensor, const Reals& wanted,
                   const Reals& bounds);

inline Verdict has_values(std::string_view name, const Tensor& tensor, const Reals& wanted) {
  return has_values(name, tensor, wanted, Reals(wanted.shape));
}

Verdict is_unwritten(std::string_view name, const Tensor& tensor);

/// Tells of both failures, if there are two.
Verdict operator&(Verdict first, const Verdict& second);

}  // namespace octavo::test
