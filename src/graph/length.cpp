#include "graph/length.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <stdexcept>

#include "plan/layout.h"

namespace octavo::graph {
namespace {

std::string product_text(std::int64_t factor, const std::vector<std::string>& names) {
  std::string product = factor != 1 || names.empty() ? std::to_string(factor) : "";
  for (const std::string& name : names) product += (product.empty() ? "" : "*") + name;
  return product;
}

std::string term_text(const Length::Term& term) {
  std::vector<std::string> names;
  names.reserve(term.symbols.size());
  for (const int symbol : term.symbols) names.push_back("s" + std::to_string(symbol));
  const std::string product = product_text(term.factor, names);
  return term.divisor == 1 ? product : "ceil(" + product + "/" + std::to_string(term.divisor) + ")";
}

}  // namespace

Length Length::symbol(int index) {
  Length length = 1;
  length.terms_.push_back({.symbols = {index}});
  return length;
}

std::optional<std::int64_t> Length::number() const {
  return terms_.empty() ? std::optional(factor_) : std::nullopt;
}

bool Length::is_multiple_of(std::int64_t divisor) const {
  return divisor == 0 ? factor_ == 0 : factor_ % divisor == 0;
}

std::optional<Length> Length::divided_by(const Length& divisor) const {
  if (divisor.factor_ == 0 || factor_ % divisor.factor_ != 0) return std::nullopt;
  if (factor_ == 0) return 0;
  if (!std::includes(terms_.begin(), terms_.end(), divisor.terms_.begin(), divisor.terms_.end())) {
    return std::nullopt;
  }
  Length quotient = factor_ / divisor.factor_;
  std::set_difference(terms_.begin(), terms_.end(), divisor.terms_.begin(), divisor.terms_.end(),
                      std::back_inserter(quotient.terms_));
  return quotient;
}

std::optional<Length> Length::ceil_divided_by(std::int64_t divisor) const {
  if (terms_.empty()) return ceil_div(factor_, divisor);
  if (is_multiple_of(divisor)) return divided_by(divisor);

  // Lowest terms, so that equal quotients compare equal.
  const auto reduced = [](Term term) {
    const std::int64_t shared = std::gcd(term.factor, term.divisor);
    term.factor /= shared;
    term.divisor /= shared;
    return term;
  };
  Term quotient = reduced({factor_, {}, divisor});
  if (terms_.size() == 1 && quotient.factor == 1) {
    // ceil(ceil(x / a) / b) is ceil(x / (a b)).
    quotient = reduced({terms_[0].factor, terms_[0].symbols, terms_[0].divisor * quotient.divisor});
  } else {
    for (const Term& term : terms_) {
      if (term.divisor != 1) return std::nullopt;
      quotient.symbols.push_back(term.symbols.front());
    }
  }
  Length result = 1;
  result.terms_.push_back(std::move(quotient));
  return result;
}

std::int64_t Length::evaluate(std::span<const std::int64_t> symbols) const {
  std::int64_t value = factor_;
  for (const Term& term : terms_) {
    std::int64_t product = term.factor;
    for (const int symbol : term.symbols) {
      if (symbol >= std::ssize(symbols)) {
        throw std::out_of_range("no value was given for the symbol s" + std::to_string(symbol));
      }
      product *= symbols[symbol];
    }
    value *= ceil_div(product, term.divisor);
  }
  return value;
}

std::string Length::text() const {
  std::vector<std::string> names;
  names.reserve(terms_.size());
  for (const Term& term : terms_) names.push_back(term_text(term));
  return product_text(factor_, names);
}

Length operator*(const Length& left, const Length& right) {
  Length product = left.factor_ * right.factor_;
  if (product.factor_ == 0) return product;
  std::merge(left.terms_.begin(), left.terms_.end(), right.terms_.begin(), right.terms_.end(),
             std::back_inserter(product.terms_));
  return product;
}

std::string text(const Lengths& lengths) {
  std::string list;
  for (const Length& length : lengths) list += (list.empty() ? "" : ", ") + length.text();
  return "[" + list + "]";
}

}  // namespace octavo::graph
