// A block's pass takes its tensors in tuples, which _core.pyi spells out. This reads them.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "bindings/tensors.h"
#include "layers/projections.h"
#include "layers/saved.h"
#include "ops/routing.h"

namespace octavo::bindings {

/// The lengths of the two vectors that a block of this shape saves.
nanobind::tuple saved_sizes(nanobind::handle block, bool is_symbolic);

class PassTensors : public Tensors {
 public:
  /// `saved` holds the block's shape and its two vectors.
  PassTensors(std::string_view operation, nanobind::handle saved)
      : PassTensors(operation, unpack<3>(saved)) {}

  Recipe recipe() const { return block_.recipe; }
  const SavedTensors& saved() const { return saved_; }

  ForwardInput forward_input(nanobind::handle tuple, nanobind::handle offsets = nanobind::none());
  ForwardLayer forward_layer(std::size_t index, nanobind::handle tuple);
  BackwardInput backward_input(nanobind::handle tuple, nanobind::handle offsets = nanobind::none());
  BackwardLayer backward_layer(std::size_t index, nanobind::handle tuple);
  std::optional<Choices> choices(nanobind::handle tuple);
  /// A 2:4 sparse activation, whose codes come with the padding of their rows.
  SparseView pruned(nanobind::handle tuple);

 private:
  PassTensors(std::string_view operation, const std::array<nanobind::handle, 3>& saved);

  SavedTensors read_saved(nanobind::handle codes, nanobind::handle floats);
  /// A layer's tuple has its adapter as a fifth item, if at all.
  std::optional<Adapter> adapter(std::size_t index, nanobind::handle layer);
  Dropout dropout(nanobind::handle probability, nanobind::handle seed);
  /// A weight that comes in FP8 brings its own scales. Another's are among the saved floats.
  View weight_scale(std::size_t index, nanobind::handle given);
  /// A stack with a matrix for each of the tensor's rows.
  std::optional<View> optional_vectors(std::string_view name, nanobind::handle tensor);

  BlockShape<std::int64_t> block_;
  SavedTensors saved_;
};

}  // namespace octavo::bindings
