#include "cuda/runtime/current_device.h"

#include <sstream>

#include "cuda/runtime/driver.h"
#include "octavo/error.h"

namespace octavo::cuda {
namespace {

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "asking about the GPU");
  return value;
}

void require_hopper(int device) {
  if (attribute(cudaDevAttrComputeCapabilityMajor, device) == 9 &&
      attribute(cudaDevAttrComputeCapabilityMinor, device) == 0) {
    return;
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, device), "asking about the GPU");
  std::ostringstream message;
  message << "GPU " << device << " is an " << properties.name << " with compute capability "
          << properties.major << '.' << properties.minor
          << ", but the kernels need a Hopper GPU (9.0), such as an H100 or H200";
  throw DeviceError(message.str());
}

}  // namespace

CurrentDevice::CurrentDevice(int device)
    : multiprocessors_(attribute(cudaDevAttrMultiProcessorCount, device)) {
  require_hopper(device);
  check(driver().get_context(&outer_context_), "reading the current context");
  check(cudaSetDevice(device), "selecting the GPU");
}

CurrentDevice::~CurrentDevice() { driver().set_context(outer_context_); }

}  // namespace octavo::cuda
