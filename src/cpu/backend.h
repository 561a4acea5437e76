#pragma once

#include <memory>

#include "plan/backend.h"

namespace octavo::cpu {

/// Uses AVX2 where the processor has it.
std::unique_ptr<Backend> make_backend(int threads);

}  // namespace octavo::cpu
