#include "graph/length.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <stdexcept>
#include <utility>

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

Length::Length(std::int64_t factor, std::vector<Term> terms) : factor_(factor) {
  if (!terms.empty()) terms_ = std::make_shared<const std::vector<Term>>(std::move(terms));
}

Length Length::symbol(int index) { return {1, {Term{.symbols = {index}}}}; }

std::optional<std::int64_t> Length::number() const {
  return terms_ ? std::nullopt : std::optional(factor_);
}

bool Length::is_multiple_of(std::int64_t divisor) const {
  return divisor == 0 ? factor_ == 0 : factor_ % divisor == 0;
}

std::optional<Length> Length::divided_by(const Length& divisor) const {
  if (divisor.factor_ == 0 || factor_ % divisor.factor_ != 0) return std::nullopt;
  if (factor_ == 0) return 0;
  if (!std::ranges::includes(terms(), divisor.terms())) return std::nullopt;
  std::vector<Term> rest;
  std::ranges::set_difference(terms(), divisor.terms(), std::back_inserter(rest));
  return Length(factor_ / divisor.factor_, std::move(rest));
}

std::optional<Length> Length::ceil_divided_by(std::int64_t divisor) const {
  if (!terms_) return ceil_div(factor_, divisor);
  if (is_multiple_of(divisor)) return divided_by(divisor);

  // Reduce to lowest terms, so that equal quotients compare equal.
  const auto reduced = [](Term term) {
    const std::int64_t shared = std::gcd(term.factor, term.divisor);
    term.factor /= shared;
    term.divisor /= shared;
    return term;
  };
  Term quotient = reduced({factor_, {}, divisor});
  if (terms().size() == 1 && quotient.factor == 1) {
    // ceil(ceil(x / a) / b) is ceil(x / (a b)).
    quotient =
        reduced({terms()[0].factor, terms()[0].symbols, terms()[0].divisor * quotient.divisor});
  } else {
    for (const Term& term : terms()) {
      if (term.divisor != 1) return std::nullopt;
      quotient.symbols.push_back(term.symbols.front());
    }
  }
  return Length(1, {quotient});
}

std::int64_t Length::evaluate(std::span<const std::int64_t> symbols) const {
  std::int64_t value = factor_;
  for (const Term& term : terms()) {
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
  names.reserve(terms().size());
  for (const Term& term : terms()) names.push_back(term_text(term));
  return product_text(factor_, names);
}

Length operator*(const Length& left, const Length& right) {
  const std::int64_t factor = left.factor_ * right.factor_;
  if (factor == 0) return 0;
  if (left.terms_ && right.terms_) {
    std::vector<Length::Term> terms;
    std::ranges::merge(left.terms(), right.terms(), std::back_inserter(terms));
    return {factor, std::move(terms)};
  }
  Length product = left.terms_ ? left : right;
  product.factor_ = factor;
  return product;
}

std::string text(const Lengths& lengths) {
  std::string list;
  for (const Length& length : lengths) list += (list.empty() ? "" : ", ") + length.text();
  return "[" + list + "]";
}

}  // namespace octavo::graph
