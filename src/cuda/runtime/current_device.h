#pragma once

#include <cuda.h>

namespace octavo::cuda {

/// Makes a Hopper GPU current on this thread, which may never have used CUDA, for its lifetime.
class CurrentDevice {
 public:
  explicit CurrentDevice(int device);
  CurrentDevice(const CurrentDevice&) = delete;
  CurrentDevice& operator=(const CurrentDevice&) = delete;
  ~CurrentDevice();

  int multiprocessors() const { return multiprocessors_; }

 private:
  // A context and not a device: going back to "device 0" would create a context there.
  CUcontext outer_context_ = nullptr;
  int multiprocessors_ = 0;
};

}  // namespace octavo::cuda
