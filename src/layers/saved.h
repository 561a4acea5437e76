// What a block's forward pass leaves for its backward pass, besides tensors of the caller's own.
//
// It all lies in two vectors, so that the caller allocates twice and knows no recipe:
//
//   e4m3      the codes of X, unless the backward pass casts it again
//   float32   | each adapter's T, in bfloat16 | each weight's scales | the norm's statistics |
//             | the product's scales | X's scales |
//
// `Size` is an integer, or a compiler's symbolic size. So nothing here branches on one.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "layers/projections.h"
#include "layers/recipe_casts.h"

namespace octavo {

inline constexpr std::size_t kDownLayer = 2;

template <typename Size>
struct BlockShape {
  Recipe recipe = Recipe::rowwise;
  Size rows = 0;  ///< of X. Experts have one for each choice.
  Size features = 0;
  std::optional<Size> groups;
  /// Each layer's out_features, or 0. In an MLP, down is third, and reads the hidden width.
  std::array<Size, kMaxProjections> widths{};
  bool is_mlp = false;
  bool has_norm = false;
  bool is_frozen = false;                     ///< then no weight is cast, and none has a gradient
  bool saves_input = false;                   ///< for a dW
  bool recasts_input = false;                 ///< then no codes are saved for that
  bool is_centered = false;                   ///< of the norm
  bool is_joined = false;                     ///< an MLP's first layer is twice the hidden width
  std::array<Size, kMaxProjections> ranks{};  ///< of each layer's adapter, or 0
};

template <typename Size>
struct SavedLayout {
  /// A contiguous stack of matrices in the vector of floats.
  struct Piece {
    Size offset = 0;
    Size batches = 1;
    Size rows = 0;
    Size columns = 0;
  };

  Size code_count = 0;
  Size float_count = 0;
  std::array<Piece, kMaxProjections> inner_products;  ///< first, and so with aligned rows
  std::array<Piece, kMaxProjections> weight_scales;
  Piece statistics;
  std::optional<Piece> product_scale;
  Piece x_scale;
  Size x_rows = 0;
  Size x_row_stride = 0;
  Size x_column_stride = 1;

  explicit SavedLayout(const BlockShape<Size>& block) : x_rows(block.rows) {
    const RecipeCasts casts = RecipeCasts::of(block.recipe);
    const Size hidden = block.is_joined ? block.widths[0] / 2 : block.widths[0];
    for (std::size_t i = 0; i < kMaxProjections; ++i) {
      inner_products.at(i) =
          take(1, block.rows, round_up(block.ranks.at(i), kRowAlignmentBytes / 2) / 2);
    }
    const bool casts_operands = !block.is_frozen && casts.is_fp8_forward;
    for (std::size_t i = 0; i < kMaxProjections && casts_operands; ++i) {
      const bool is_down = block.is_mlp && i == kDownLayer;
      weight_scales.at(i) = take_scales(casts.weight, block.groups.value_or(1), block.widths.at(i),
                                        is_down ? hidden : block.features);
    }
    if (block.has_norm)
      statistics = take(1, Norm::statistics_per_row(block.is_centered), block.rows);
    if (block.is_mlp && casts_operands && casts.saves_forward_input()) {
      product_scale = take_scales(casts.weight, 1, block.rows, hidden);
    }
    if (!block.saves_input || (block.recasts_input && !casts.saves_forward_input())) return;
    if (!block.recasts_input) lay_out_codes(block, casts);
    x_scale = take_scales(casts.weight, 1, x_rows, block.features);
  }

 private:
  void lay_out_codes(const BlockShape<Size>& block, const RecipeCasts& casts) {
    if (casts.saves_forward_input()) {
      x_row_stride = round_up(block.features, kRowAlignmentBytes);
      code_count = block.rows * x_row_stride;
      return;
    }
    // These codes serve dW alone, so they lie as it reads them: by columns, and padded with groups.
    x_row_stride = 1;
    x_column_stride = Groups::max_tiles(block.rows, block.groups.value_or(0)) * kTileLength;
    code_count = block.features * x_column_stride;
    if (block.groups) x_rows = x_column_stride;
  }

  Piece take_scales(Granularity granularity, const Size& batches, const Size& rows,
                    const Size& columns) {
    if (granularity == Granularity::row) return take(batches, rows, 1);
    if (granularity == Granularity::tensor) return take(1, 1, 1);
    return take(batches, ceil_div(rows, kTileLength), ceil_div(columns, kTileLength));
  }

  Piece take(const Size& batches, const Size& rows, const Size& columns) {
    Piece piece{float_count, batches, rows, columns};
    float_count = float_count + batches * rows * columns;
    return piece;
  }
};

/// The views that the passes take. A vector that a pass doesn't read may be null.
class SavedTensors {
 public:
  using Layout = SavedLayout<std::int64_t>;

  SavedTensors(const BlockShape<std::int64_t>& block, void* codes, void* floats)
      : layout_(block),
        features_(block.features),
        has_codes_(!block.recasts_input),
        codes_(codes),
        floats_(floats) {}

  const Layout& layout() const { return layout_; }
  View weight_scale(std::size_t layer) const { return view(layout_.weight_scales.at(layer)); }
  View inner_product(std::size_t layer, std::int64_t rank) const {
    const View floats = view(layout_.inner_products.at(layer));
    return {
        floats.data, DType::bfloat16, {1, floats.shape.rows, rank}, {0, 2 * floats.strides.row, 1}};
  }

  View statistics() const { return view(layout_.statistics); }

  std::optional<View> product_scale() const {
    return layout_.product_scale ? std::optional(view(*layout_.product_scale)) : std::nullopt;
  }

  SavedInput input() const {
    const Strides strides{0, layout_.x_row_stride, layout_.x_column_stride};
    const View codes{codes_, DType::e4m3, {1, layout_.x_rows, features_}, strides};
    return {has_codes_ ? std::optional(codes) : std::nullopt, view(layout_.x_scale)};
  }

 private:
  View view(const Layout::Piece& piece) const {
    float* const data = floats_ == nullptr ? nullptr : static_cast<float*>(floats_) + piece.offset;
    return View::contiguous(data, DType::float32, {piece.batches, piece.rows, piece.columns});
  }

  Layout layout_;
  std::int64_t features_;
  bool has_codes_;
  void* codes_;
  void* floats_;
};

}  // namespace octavo
