#include "harness/integers.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <sstream>

namespace octavo::test {
namespace {

constexpr int kGuardLength = 64;
constexpr int kUnwrittenInteger = 0x7F7F7F7F;
constexpr int kShownEntries = 5;

template <typename Integer>
Buffer spread(DeviceKind device, const std::vector<std::int64_t>& values, int stride) {
  std::vector<Integer> image(values.empty() ? 0 : (values.size() - 1) * stride + 1, -1);
  for (std::size_t i = 0; i < values.size(); ++i)
    image[i * stride] = static_cast<Integer>(values[i]);
  return {device, std::as_bytes(std::span(image))};
}

template <typename Integer>
void print_entry(std::ostream& stream, std::span<const Integer> fields) {
  for (const Integer field : fields) {
    stream << ' ' << (field == kUnwrittenInteger ? "unwritten" : std::to_string(field));
  }
}

}  // namespace

IndexVector::IndexVector(DeviceKind device, const std::vector<std::int64_t>& values,
                         IndexLayout layout)
    : buffer_(layout.is_wide ? spread<std::int64_t>(device, values, layout.stride)
                             : spread<std::int32_t>(device, values, layout.stride)),
      indices_{buffer_.bytes().data(), layout.is_wide, std::ssize(values), layout.stride} {}

IntegerOutput::IntegerOutput(DeviceKind device, std::int64_t count)
    : buffer_(spread<int>(
          device, std::vector<std::int64_t>(kGuardLength + count + kGuardLength, kUnwrittenInteger),
          1)) {}

int* IntegerOutput::data() const {
  return reinterpret_cast<int*>(buffer_.bytes().data()) + kGuardLength;
}

std::vector<int> IntegerOutput::download() const {
  const std::vector<std::byte> bytes = buffer_.download();
  std::vector<int> image(bytes.size() / sizeof(int));
  std::memcpy(image.data(), bytes.data(), bytes.size());
  return image;
}

Verdict IntegerOutput::holds(std::string_view name, const std::vector<std::int64_t>& wanted,
                             int fields) const {
  const std::vector<int> image = download();
  if (image.size() != kGuardLength + wanted.size() + kGuardLength) {
    return testing::AssertionFailure() << "\n  " << name << " has another size than is wanted";
  }
  std::int64_t wrong = 0;
  std::ostringstream examples;
  for (std::size_t first = 0; first < wanted.size(); first += fields) {
    const auto got = std::span(image).subspan(kGuardLength + first, fields);
    const auto right = std::span(wanted).subspan(first, fields);
    if (std::ranges::equal(got, right) || ++wrong > kShownEntries) continue;
    print_entry(examples << "\n    [" << first / fields << "] is", got);
    print_entry(examples << ", wanted", right);
  }
  if (wrong == 0) return keeps_guards(name);
  return (testing::AssertionFailure() << "\n  " << name << ": " << wrong << " of "
                                      << wanted.size() / fields << " wrong" << examples.str()) &
         keeps_guards(name);
}

Verdict IntegerOutput::keeps_guards(std::string_view name) const {
  const std::vector<int> image = download();
  for (const std::int64_t guard : {std::ptrdiff_t{0}, std::ssize(image) - kGuardLength}) {
    for (std::int64_t i = guard; i < guard + kGuardLength; ++i) {
      if (image[i] == kUnwrittenInteger) continue;
      return testing::AssertionFailure()
             << "\n  " << name << " has " << image[i] << " outside it, at " << i - kGuardLength;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace octavo::test
