"""The FP8 linear function for rows that fall into groups."""

import torch
from torch import Tensor

from octavo._bridge.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_bias,
    check_one_device,
    check_tensor,
)
from octavo._layers.linear import apply_layer
from octavo._layers.moe.checks import check_expert_count, check_recipe
from octavo._layers.weight import FrozenWeight, Weight, check_weight, tensors_of

_OPERATION = "grouped_linear"


def check_grouped(x: Tensor, weight: Weight, offsets: Tensor, bias: Tensor | None) -> None:
    check_tensor(_OPERATION, "x", x, FLOAT_DTYPES)
    check_weight(_OPERATION, "weight", weight)
    check_tensor(_OPERATION, "offsets", offsets, INDEX_DTYPES)
    if x.ndim != 2 or len(weight.shape) != 3 or x.shape[1] != weight.shape[2]:
        raise ValueError(
            f"octavo.{_OPERATION}: x is {list(x.shape)} and weight is {list(weight.shape)}, but "
            "they must be [rows, in_features] and [groups, out_features, in_features]; pass "
            "weight.mT if it is stored the other way"
        )
    groups, out_features, _ = weight.shape
    check_expert_count(_OPERATION, groups)
    if offsets.shape != (groups,):
        raise ValueError(
            f"octavo.{_OPERATION}: offsets has the shape {list(offsets.shape)}, but must be "
            f"[{groups}]: where each group's rows end, with no leading 0"
        )
    check_bias(_OPERATION, bias, groups, out_features)
    check_one_device(_OPERATION, x, *tensors_of(weight), offsets, bias)


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str = "rowwise",
) -> Tensor:
    """`linear` with a weight and a bias for each group of consecutive rows.

    Groups may have any size. Rows after the last group are zero in the output and in the gradient
    of `x`. Offsets that fall, are negative or pass the last row are an error on the CPU. On a GPU,
    where the host never reads them, they are clamped.

    Args:
        x: [rows, in_features], in float32, float16 or bfloat16.
        weight: [groups, out_features, in_features], in any of those, with up to 4096 groups. It may
            be a transposed view.
        offsets: [groups], in int32 or int64 and on the device of `x`: where each group's rows end.
        bias: [groups, out_features].
        recipe: "rowwise", "blockwise" or "backward".
    """
    check_recipe(_OPERATION, recipe)
    check_grouped(x, weight, offsets, bias)
    return apply_layer(x, weight, bias, recipe, offsets)


def experts_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """Rows after the last group count as the last's."""
    numbers = torch.arange(rows, device=offsets.device)
    return torch.searchsorted(offsets, numbers, right=True).clamp(max=offsets.shape[0] - 1)


def apply_grouped(
    x: Tensor, weight: Weight, offsets: Tensor, bias: Tensor | None = None, recipe: str = "rowwise"
) -> Tensor:
    """`grouped_linear` for a weight that may be frozen, and then has a recipe of its own."""
    if not isinstance(weight, FrozenWeight):
        return grouped_linear(x, weight, offsets, bias, recipe=recipe)
    check_grouped(x, weight, offsets, bias)
    static = weight.input_scale
    if weight.parts > 1 and (static is not None or not weight.has_scales_for(1)):
        biases = [None] * weight.parts if bias is None else bias.chunk(weight.parts, 1)
        parts = zip(weight.split(weight.parts), biases, strict=True)
        return torch.cat([apply_grouped(x, part, offsets, own) for part, own in parts], 1)
    of_rows = None if static is None else static[experts_of_rows(offsets, x.shape[0])]
    return apply_layer(x, weight, bias, offsets=offsets, input_scale=of_rows)
