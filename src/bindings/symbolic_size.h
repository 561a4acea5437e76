// Lets the core's formulas for sizes run on a compiler's symbolic integers.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <utility>

namespace octavo::bindings {

/// Any Python number. Division rounds down, as that of sizes does in C++.
class SymbolicSize {
 public:
  SymbolicSize(std::int64_t value = 0) : value_(nanobind::int_(value)) {}  // NOLINT(*-explicit-*)
  explicit SymbolicSize(nanobind::object value) : value_(std::move(value)) {}

  const nanobind::object& value() const { return value_; }

  friend SymbolicSize operator+(const SymbolicSize& a, const SymbolicSize& b) {
    return SymbolicSize(a.value_ + b.value_);
  }
  friend SymbolicSize operator-(const SymbolicSize& a, const SymbolicSize& b) {
    return SymbolicSize(a.value_ - b.value_);
  }
  friend SymbolicSize operator*(const SymbolicSize& a, const SymbolicSize& b) {
    return SymbolicSize(a.value_ * b.value_);
  }
  friend SymbolicSize operator/(const SymbolicSize& a, const SymbolicSize& b) {
    return SymbolicSize(a.value_.floor_div(b.value_));
  }

 private:
  nanobind::object value_;
};

}  // namespace octavo::bindings
