"""Rotary position embedding, as models commonly write it."""

import torch
from torch import Tensor

_BASE = 10_000.0


def rotation_table(context: int, head_width: int) -> Tensor:
    """Cosines and sines for each position and feature: [2, context, 1, head_width]."""
    frequencies = _BASE ** (-torch.arange(0, head_width, 2) / head_width)
    angles = torch.outer(torch.arange(context), frequencies).repeat(1, 2)[:, None]
    return torch.stack([angles.cos(), angles.sin()])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [batch, context, heads, head_width]. A head's two halves form the pairs."""
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([-second, first], -1), sin)
