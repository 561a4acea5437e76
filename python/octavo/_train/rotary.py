"""Rotary position embedding, in two elementwise passes each way."""

from typing import Any

import torch
from torch import Tensor

_BASE = 10_000.0


def rotation_table(context: int, head_width: int) -> Tensor:
    """A 2×2 rotation for each position and pair of features: [context, 1, 2, 2, head_width / 2]."""
    frequencies = _BASE ** (-torch.arange(0, head_width, 2) / head_width)
    angles = torch.outer(torch.arange(context), frequencies)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([cos, -sin, sin, cos], dim=1).view(context, 1, 2, 2, -1)


def _multiply(table: Tensor, x: Tensor) -> Tensor:
    first, second = x.unflatten(-1, (2, 1, -1)).unbind(-3)
    first_column, second_column = table.unbind(-2)
    product: Tensor = first * first_column
    return product.addcmul_(second, second_column).flatten(-2)


class _Rotate(torch.autograd.Function):
    """The gradient of a rotation is its transpose. Autograd would find that in five passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor) -> Tensor:
        ctx.save_for_backward(table)
        return _multiply(table, x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (table,) = ctx.saved_tensors
        return _multiply(table.transpose(-3, -2), gradient), None


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Turns `x` of [batch, context, heads, head_width]. A head's two halves form the pairs."""
    rotated: Tensor = _Rotate.apply(x, table)  # type: ignore[no-untyped-call]
    return rotated
