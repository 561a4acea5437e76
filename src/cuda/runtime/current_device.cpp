#include "cuda/runtime/current_device.h"

#include <array>
#include <atomic>
#include <sstream>
#include <utility>

#include "cuda/runtime/driver.h"
#include "octavo/error.h"

namespace octavo::cuda {
namespace {

int attribute(cudaDeviceAttr name, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, name, device), "asking about the GPU");
  return value;
}

int driver_version() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "asking about the driver");
  return version;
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

void require_recent_driver(int cuda_version) {
  constexpr int kMinCudaVersion = 13000;
  if (cuda_version >= kMinCudaVersion) return;
  std::ostringstream message;
  if (cuda_version == 0) {
    message << "no NVIDIA driver was found";
  } else {
    message << "the NVIDIA driver runs CUDA " << cuda_version / 1000 << '.'
            << cuda_version % 1000 / 10 << " at most";
  }
  message << ", but the kernels need CUDA 13; install driver 580 or later";
  throw DeviceError(message.str());
}

int count_hopper_multiprocessors(int device) {
  // Cache the answer: it never changes, and asking takes as long as a small cast.
  static std::array<std::atomic<int>, 64> known{};
  const bool has_entry = device >= 0 && std::cmp_less(device, known.size());
  int count = has_entry ? known[device].load(std::memory_order_relaxed) : 0;
  if (count == 0) {
    // This comes first: under an old driver any other CUDA call fails, without naming the remedy.
    require_recent_driver(driver_version());
    require_hopper(device);
    count = attribute(cudaDevAttrMultiProcessorCount, device);
    if (has_entry) known[device].store(count, std::memory_order_relaxed);
  }
  return count;
}

CurrentDevice::CurrentDevice(int device) {
  check(driver().get_context(&outer_context_), "reading the current context");
  CUdevice outer_device = -1;
  if (outer_context_ != nullptr)
    check(driver().get_device(&outer_device), "reading the current GPU");
  switched_ = outer_device != device;
  if (switched_) check(cudaSetDevice(device), "selecting the GPU");
}

CurrentDevice::~CurrentDevice() {
  if (switched_) driver().set_context(outer_context_);
}

}  // namespace octavo::cuda
