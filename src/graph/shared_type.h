// A type that many nodes hold at once.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "graph/type.h"

namespace octavo::graph {

/// An optional, immutable `Type` that nodes share. Even a huge graph has few distinct types, so a
/// node is cheap to copy, and its type is likely to be in the cache.
class SharedType {
 public:
  struct Hash {
    std::size_t operator()(const SharedType& type) const { return type ? type.held_->hash : 0; }
  };

  SharedType() = default;
  // NOLINTBEGIN(*-explicit-*): it stands in for both
  SharedType(Type type);
  SharedType(const std::optional<Type>& type)
      : SharedType(type ? SharedType(*type) : SharedType()) {}
  // NOLINTEND(*-explicit-*)

  explicit operator bool() const { return held_ != nullptr; }
  const Type& operator*() const { return held_->type; }
  const Type* operator->() const { return &held_->type; }
  std::optional<Type> copy() const { return held_ ? std::optional(held_->type) : std::nullopt; }

  friend bool operator==(const SharedType& left, const SharedType& right) {
    return left.held_ == right.held_ || (left && right && *left == *right);
  }

 private:
  struct Held {
    Type type;
    std::size_t hash;
  };

  std::shared_ptr<const Held> held_;
};

}  // namespace octavo::graph
