// Sizes and strides that may depend on what is known only at run time, such as the token count.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace octavo::graph {

/// A whole number times a product of symbols. Equal lengths are equal at run time; unequal ones may
/// be too. The front end makes a symbol of any expression that isn't such a product.
class Length {
 public:
  /// ceil(factor * the product of symbols / divisor). A plain symbol has factor and divisor 1.
  struct Term {
    std::int64_t factor = 1;
    std::vector<int> symbols;  ///< sorted
    std::int64_t divisor = 1;

    auto operator<=>(const Term&) const = default;
  };

  Length(std::int64_t number = 0) : factor_(number) {}  // NOLINT(*-explicit-*): numbers are lengths
  static Length symbol(int index);

  std::int64_t factor() const { return factor_; }
  std::span<const Term> terms() const { return terms_ ? *terms_ : std::span<const Term>(); }

  std::optional<std::int64_t> number() const;
  /// Whether it is a multiple for all values of the symbols.
  bool is_multiple_of(std::int64_t divisor) const;
  /// The quotient, if it is exact for all values of the symbols.
  std::optional<Length> divided_by(const Length& divisor) const;
  /// The quotient, rounded up. Empty only where that would round a rounded term again.
  std::optional<Length> ceil_divided_by(std::int64_t divisor) const;
  std::int64_t evaluate(std::span<const std::int64_t> symbols) const;
  /// Such as "4096*s0".
  std::string text() const;

  friend Length operator*(const Length& left, const Length& right);
  friend bool operator==(const Length& left, const Length& right) {
    return left.factor_ == right.factor_ &&
           (left.terms_ == right.terms_ || std::ranges::equal(left.terms(), right.terms()));
  }

 private:
  Length(std::int64_t factor, std::vector<Term> terms);

  std::int64_t factor_;
  /// Sorted, and null for a number. Copies share them, because passes copy lengths all the time.
  std::shared_ptr<const std::vector<Term>> terms_;
};

using Lengths = std::vector<Length>;

/// Such as "[s0, 4096]".
std::string text(const Lengths& lengths);

}  // namespace octavo::graph
