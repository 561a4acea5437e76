// Octavo's exceptions. A message names the operation, the value received and the one expected.
#pragma once

#include <stdexcept>

namespace octavo {

/// An argument has the wrong shape, layout or value.
struct ValueError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// An argument has the wrong dtype.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

/// The device can't run the operation, or reported a failure.
struct DeviceError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

}  // namespace octavo
