// The values that a node reads.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <initializer_list>
#include <span>
#include <vector>

namespace octavo::graph {

/// A node's result, named by the node's index in its graph.
using Value = int;

/// A small vector: a short list is stored inline, so a walk over a graph reads memory in order.
class Operands {
 public:
  // NOLINTBEGIN(*-explicit-*): passes work on vectors
  Operands(std::initializer_list<Value> values = {}) : Operands(std::span(values)) {}
  Operands(const std::vector<Value>& values) : Operands(std::span(values)) {}
  operator std::vector<Value>() const { return {begin(), end()}; }
  // NOLINTEND(*-explicit-*)

  const Value* begin() const { return many_.empty() ? few_.data() : many_.data(); }
  const Value* end() const { return begin() + size_; }
  std::size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }
  const Value& operator[](std::size_t place) const { return begin()[place]; }
  const Value& back() const { return end()[-1]; }
  bool operator==(const Operands&) const = default;

 private:
  explicit Operands(std::span<const Value> values) : size_(static_cast<int>(values.size())) {
    if (values.size() > few_.size()) {
      many_.assign(values.begin(), values.end());
    } else {
      std::ranges::copy(values, few_.begin());
    }
  }

  int size_;
  std::array<Value, 3> few_{};
  std::vector<Value> many_;
};

}  // namespace octavo::graph
