#pragma once

#include <memory>

#include "plan/backend.h"

namespace octavo::cpu {

struct Kernels;

/// Uses AVX2 where the processor has it.
std::unique_ptr<Backend> make_backend(int threads);

/// Uses the given kernels, so that tests can compare one set with another.
std::unique_ptr<Backend> make_backend(int threads, const Kernels& kernels);

}  // namespace octavo::cpu
