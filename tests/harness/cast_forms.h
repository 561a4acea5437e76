// Cast jobs' forms, made from test tensors.
#pragma once

#include <initializer_list>

#include "harness/tensor.h"
#include "plan/cast_jobs.h"

namespace octavo::test {

inline CastForm local_form(const QuantizedTensor& out, const ScaleRule& rule,
                           const ScaleMap& fold = {}) {
  return {.codes = out.codes.view(),
          .scales = ScaleMap::of(out.view()),
          .granularity = out.granularity,
          .rule = rule,
          .amax = {},
          .fold = fold};
}

inline TileCastJob tile_cast(const Tensor& x, std::initializer_list<CastForm> forms) {
  TileCastJob job{.x = x.view(), .forms = {}, .reset = {}};
  for (const CastForm& form : forms) job.forms.at(job.form_count++) = form;
  return job;
}

}  // namespace octavo::test
