#pragma once

#include <cuda.h>

namespace octavo::cuda {

/// Throws a DeviceError unless `device` is a Hopper GPU.
int count_hopper_multiprocessors(int device);

/// Makes a GPU current on this thread, which may never have used CUDA, for its lifetime.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

 private:
  // A context and not a device: going back to "device 0" would create a context there.
  CUcontext outer_context_ = nullptr;
  bool switched_ = false;
};

}  // namespace octavo::cuda
