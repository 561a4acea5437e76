// The GPU keeps computed values in registers. Here they are stored, and go through the usual casts.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>

#include "cpu/jobs.h"
#include "cpu/row_norm.h"
#include "cpu/runs.h"
#include "cpu/tiles.h"

namespace octavo::cpu {
namespace {

/// The memory of a computed matrix: `wanted` if that is present, or else a buffer of its own.
class Values {
 public:
  Values(const View& wanted, const View& like, bool is_needed = true) : view_(wanted) {
    if (wanted.data != nullptr || !is_needed) return;
    memory_ = std::make_unique_for_overwrite<std::byte[]>(like.shape.elements() *
                                                          element_bytes(like.dtype));
    view_ = View::contiguous(memory_.get(), like.dtype, like.shape);
  }

  const View& view() const { return view_; }

  void store(const Kernels& kernels, const Run& values, const Region& run) const {
    if (view_.data != nullptr) store_row(kernels, values.data(), slice(view_, run), 0);
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
  View view_;
};

template <typename Source>
void cast_if_wanted(const FusedRowJob<Source>& job, const Values& values, const Machine& machine) {
  if (job.casts()) cast_rows({values.view(), job.form, job.plan, {}}, machine);
}

float weight_of(const GatedProduct& source, std::int64_t row) {
  return source.row_weights != nullptr ? source.row_weights[row] : 1.0F;
}

Run load_up(const GatedProduct& source, const Region& run, const Kernels& kernels) {
  if (source.has_up()) return load_run(kernels, source.up, run);
  Run ones;
  std::fill_n(ones.begin(), run.columns, 1.0F);
  return ones;
}

/// Calls `body(run, values, slopes)` with the activation of each run of the gate. It skips rows in
/// no group.
template <typename Body>
void for_each_activated_run(const GatedProduct& source, const Groups& groups,
                            const Machine& machine, const Body& body) {
  Shape shape = source.gate.shape;
  if (groups) shape.rows = rest_of(groups).begin;
  for_each_region({shape, 1, kRunLength}, machine.threads, [&](const Region& run) {
    Run values = load_run(machine.kernels, source.gate, run);
    Run slopes;
    visit_activation(source.activation, [&]<Activation Kind>() {
      for (int i = 0; i < run.columns; ++i) {
        const Activated activated = activate<Kind>(values[i]);
        values[i] = activated.value;
        slopes[i] = activated.slope;
      }
    });
    body(run, values, slopes);
  });
}

void store_weight_shares(const GatedGradientJob& job, const Region& run, const Run& gradient,
                         const Run& activated, const Run& up) {
  static_assert(kRunLength % kTileLength == 0, "a tile must lie within one run");
  for (std::int64_t first = 0; first < run.columns; first += kTileLength) {
    float share = 0;
    for (std::int64_t i = first; i < std::min(first + kTileLength, run.columns); ++i) {
      share += gradient[i] * (activated[i] * up[i]);
    }
    const std::int64_t tile = (run.column + first) / kTileLength;
    job.row_weight_shares[tile * job.gradient.shape.rows + job.choice_of_row[run.row]] = share;
  }
}

}  // namespace

void cast_normalized(const FusedRowJob<RowNorm>& job, const Machine& machine) {
  const Values values(job.values, job.source.x);
  normalize({job.source, {}, 1, values.view(), job.plan}, machine);
  cast_if_wanted(job, values, machine);
}

void recast_normalized(const NormRecastJob& job, const Machine& machine) {
  const Values values({}, job.norm.x);
  for_each_region({job.norm.x.shape, 1, kRunLength}, machine.threads, [&](const Region& run) {
    values.store(machine.kernels, normalized(job.norm, run, machine.kernels), run);
  });
  cast_tiles({.x = values.view(), .forms = {job.form}, .reset = {}}, machine);
}

void cast_gated(const FusedRowJob<GatedProduct>& job, const Machine& machine) {
  const Values product(job.values, job.source.gate);
  const auto multiply_run = [&](const Region& run, const Run& activated, const Run& /*slopes*/) {
    Run up = load_up(job.source, run, machine.kernels);
    const float weight = weight_of(job.source, run.row);
    for (int i = 0; i < run.columns; ++i) up[i] = activated[i] * up[i] * weight;
    product.store(machine.kernels, up, run);
  };
  for_each_activated_run(job.source, {}, machine, multiply_run);
  cast_if_wanted(job, product, machine);
  count_pruning(job.source.gate, job.source.counts, machine);
}

void cast_gathered(const FusedRowJob<GatheredRows>& job, const Machine& machine) {
  const View& x = job.source.x;
  const Shape shape = job.source.shape();
  const Values gathered(job.values, {nullptr, x.dtype, shape, {}});
  for_each_region({shape, 1, shape.columns}, machine.threads, [&](const Region& row) {
    const View source = slice(x, {0, job.source.routing.token_of_row[row.row], 0, 1, row.columns});
    std::memcpy(slice(gathered.view(), row).data, source.data,
                row.columns * element_bytes(x.dtype));
  });
  cast_if_wanted(job, gathered, machine);
}

void cast_gated_gradient(const GatedGradientJob& job, const Machine& machine) {
  const std::array outputs{&job.gate_gradient, &job.up_gradient, &job.product};
  const auto values_for = [&](const TileOutputs& output) {
    return Values(output.values, job.gradient, output.is_cast());
  };
  const std::array values{values_for(job.gate_gradient), values_for(job.up_gradient),
                          values_for(job.product)};

  const auto compute_run = [&](const Region& run, const Run& activated, const Run& slopes) {
    const Run up = load_up(job.source, run, machine.kernels);
    const Run gradient = load_run(machine.kernels, job.gradient, run);
    const float weight = weight_of(job.source, run.row);
    std::array<Run, 3> results;
    for (int i = 0; i < run.columns; ++i) {
      results[1][i] = gradient[i] * weight * activated[i];
      results[2][i] = activated[i] * up[i] * weight;
    }
    visit_activation(job.source.activation, [&]<Activation Kind>() {
      for (int i = 0; i < run.columns; ++i) {
        results[0][i] = backpropagate<Kind>(gradient[i] * weight * up[i], slopes[i]);
      }
    });
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i].store(machine.kernels, results[i], run);
    if (job.row_weight_shares != nullptr) store_weight_shares(job, run, gradient, activated, up);
  };
  for_each_activated_run(job.source, job.groups, machine, compute_run);

  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const TileOutputs& output = *outputs[i];
    if (!output.is_cast()) continue;
    cast_tiles({.x = values[i].view(),
                .forms = output.forms,
                .tile_column_sums = output.tile_column_sums,
                .reset = {},
                .groups = job.groups},
               machine);
  }
}

}  // namespace octavo::cpu
