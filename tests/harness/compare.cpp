#include "harness/compare.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <sstream>
#include <string>

#include "ops/checks.h"

namespace octavo::test {
namespace {

constexpr int kShownElements = 5;

void print_element(std::ostream& stream, DType dtype, std::uint32_t bits) {
  stream << decode(dtype, bits) << " (0x" << std::hex << bits << std::dec << ')';
}

/// Collects the wrong elements of one tensor.
class Findings {
 public:
  explicit Findings(const Tensor& tensor) : view_(tensor.view()), contents_(tensor.inspect()) {
    examples_.precision(9);
  }

  const Array& got() const { return contents_.array; }

  /// `print_wanted(stream)` is called for the first few only.
  template <typename Print>
  void add(Index index, const Print& print_wanted) {
    if (wrong_ == 0) low_ = high_ = index;
    low_ = {low_.batch, std::min(low_.row, index.row), std::min(low_.column, index.column)};
    high_ = {index.batch, std::max(high_.row, index.row), std::max(high_.column, index.column)};
    if (got()[index] == poison_bits(view_.dtype)) ++poisoned_;
    if (++wrong_ > kShownElements) return;
    examples_ << "\n    [" << index.batch << ", " << index.row << ", " << index.column << "] is ";
    print_element(examples_, view_.dtype, got()[index]);
    examples_ << ", wanted ";
    print_wanted(examples_);
  }

  Verdict verdict(std::string_view name) const {
    const std::vector<std::int64_t>& strays = contents_.stray_writes;
    if (wrong_ == 0 && strays.empty()) return testing::AssertionSuccess();
    std::ostringstream text;
    text << "\n  " << name << ": " << view_.dtype << ' ' << view_.shape << ", strides ("
         << view_.strides.batch << ", " << view_.strides.row << ", " << view_.strides.column << ')';
    if (wrong_ > 0) {
      text << "\n    " << wrong_ << " of " << view_.shape.elements() << " wrong (" << poisoned_
           << " still poison), within batches " << low_.batch << '-' << high_.batch << ", rows "
           << low_.row << '-' << high_.row << ", columns " << low_.column << '-' << high_.column
           << examples_.str();
    }
    if (!strays.empty()) {
      text << "\n    " << strays.size() << " writes outside the view, first at offsets";
      for (int i = 0; i < kShownElements && i < std::ssize(strays); ++i) text << ' ' << strays[i];
    }
    return testing::AssertionFailure() << text.str();
  }

 private:
  View view_;
  Tensor::Contents contents_;
  std::int64_t wrong_ = 0;
  std::int64_t poisoned_ = 0;
  Index low_{};
  Index high_{};
  std::ostringstream examples_;
};

Verdict has_shape(std::string_view name, const Tensor& tensor, Shape wanted) {
  if (tensor.view().shape == wanted) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "\n  " << name << " has another shape than its expectation";
}

}  // namespace

Verdict has_bits(std::string_view name, const Tensor& tensor, const Array& wanted) {
  if (Verdict verdict = has_shape(name, tensor, wanted.shape); !verdict) return verdict;
  Findings findings(tensor);
  for_each_index(wanted.shape, [&](Index index) {
    if (findings.got()[index] == wanted[index]) return;
    findings.add(index, [&](std::ostream& to) { print_element(to, wanted.dtype, wanted[index]); });
  });
  return findings.verdict(name);
}

Verdict has_bits(std::string_view name, const QuantizedTensor& tensor,
                 const QuantizedArray& wanted) {
  return has_bits(std::string(name) + "'s scales", tensor.scales, wanted.scales) &
         has_bits(std::string(name) + "'s codes", tensor.codes, wanted.codes);
}

Verdict has_values(std::string_view name, const Tensor& tensor, const Reals& wanted,
                   const Reals& bounds) {
  if (Verdict verdict = has_shape(name, tensor, wanted.shape); !verdict) return verdict;
  Findings findings(tensor);
  const DType dtype = tensor.view().dtype;
  const auto rounded = [&](double value) {
    return decode(dtype, encode(dtype, static_cast<float>(value)));
  };
  for_each_index(wanted.shape, [&](Index index) {
    const float got = findings.got().value(index);
    const double value = wanted[index];
    if (value == kUnwritten) {
      if (findings.got()[index] == poison_bits(dtype)) return;
      return findings.add(index, [](std::ostream& to) { to << "no write"; });
    }
    const double bound = std::isfinite(value) ? bounds[index] : 0;
    const bool right = std::isnan(value)
                           ? std::isnan(got) && findings.got()[index] != poison_bits(dtype)
                           : rounded(value - bound) <= got && got <= rounded(value + bound);
    if (right) return;
    findings.add(index, [&](std::ostream& to) {
      to << value;
      if (bound > 0) to << " +- " << static_cast<float>(bound);
    });
  });
  return findings.verdict(name);
}

Verdict is_unwritten(std::string_view name, const Tensor& tensor) {
  Reals wanted(tensor.view().shape);
  std::ranges::fill(wanted.elements, kUnwritten);
  return has_values(name, tensor, wanted);
}

Verdict operator&(Verdict first, const Verdict& second) {
  if (first) return second;
  return first << second.message();
}

}  // namespace octavo::test
