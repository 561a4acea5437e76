// Checks that the fused jobs can read a layer's matrices.
#pragma once

#include "layers/projections.h"
#include "ops/checks.h"
#include "plan/fused_jobs.h"

namespace octavo {

/// `view` is read or written beside `like`, by one fused job.
void check_fused_matrix(const Checks& check, std::string_view name, const View& view,
                        const View& like);

/// One that experts gather rows from, or sum rows into.
void check_token_matrix(const Checks& check, std::string_view name, const View& view,
                        std::int64_t tokens);
RmsNorm checked_norm(const Checks& check, const Norm& norm, const View& x);
void check_gated_product(const Checks& check, const GatedProduct& product);

}  // namespace octavo
