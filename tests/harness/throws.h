#pragma once

#include <functional>
#include <string_view>

#include "harness/compare.h"

namespace octavo::test {

using Operation = std::function<void(const Context&)>;

/// The message must name an operation, and hold `part`.
template <typename Error>
Verdict throws(const Operation& operation, const Context& context, std::string_view part) {
  try {
    operation(context);
  } catch (const Error& error) {
    const std::string_view message = error.what();
    if (message.starts_with("octavo.") && message.find(part) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "it said: " << message;
  }
  return testing::AssertionFailure() << "it threw nothing";
}

}  // namespace octavo::test
