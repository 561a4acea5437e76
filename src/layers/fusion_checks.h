// Checks that the fused jobs can read a layer's matrices.
#pragma once

#include "layers/gate.h"
#include "layers/norm.h"
#include "ops/checks.h"
#include "plan/fused_jobs.h"

namespace octavo {

/// Of any float dtype.
void check_aligned_matrix(const Checks& check, std::string_view name, const View& view,
                          Shape shape);

/// `view` is read or written beside `like`, by one fused job, and so has its dtype too.
void check_fused_matrix(const Checks& check, std::string_view name, const View& view,
                        const View& like);

/// One that experts gather rows from, or sum rows into.
void check_token_matrix(const Checks& check, std::string_view name, const View& view,
                        std::int64_t tokens);
RowNorm checked_norm(const Checks& check, const Norm& norm, const View& x);
GatedProduct checked_product(const Checks& check, const Gate& gate);

}  // namespace octavo
