// The interpreter's tensors, and the memory that it lays them out in.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

namespace octavo::graph {

/// Lengths, strides or offsets, once the symbols are known.
using Numbers = std::vector<std::int64_t>;

/// A tensor's values: row-major, and in float64 whatever the dtype.
struct Tensor {
  Numbers shape;
  std::vector<double> elements;
};

Numbers row_major_strides(const Numbers& shape);

/// For each element in row-major order, the sum of `offset(axis, index)` over the axes.
Numbers offsets_of(const Numbers& shape,
                   const std::function<std::int64_t(int, std::int64_t)>& offset);

/// A place in a buffer. Whatever was never written reads as NaN, inside the buffer or past it.
class Memory {
 public:
  Memory() = default;
  /// Lays out `tensor` in a new buffer that is just long enough.
  Memory(const Tensor& tensor, const Numbers& strides);

  Memory advanced(std::int64_t elements) const;
  Tensor read(const Numbers& shape, const Numbers& strides) const;

 private:
  std::shared_ptr<std::vector<double>> buffer_ = std::make_shared<std::vector<double>>();
  std::int64_t start_ = 0;
};

}  // namespace octavo::graph
