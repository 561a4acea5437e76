"""A norm on its own: before layers that aren't in FP8, or before a residual sum."""

import math
from functools import partial
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.autograd import can_pass
from octavo._bridge.block import Block
from octavo._bridge.checks import FLOAT_DTYPES, check_dtype, check_tensor
from octavo._bridge.fields import Flat
from octavo._bridge.replay import CoreCall
from octavo._bridge.strides import as_padded_matrix
from octavo._layers.fused.operands import (
    NO_RESIDUAL,
    Norm,
    Residual,
    aligned,
    check_norm,
    check_residual,
    core_norm,
    core_residual,
    sum_dtype,
)

_OPERATION = "normalize"


class _Inputs(NamedTuple):
    x: Tensor
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    residual: Tensor | None
    epsilon: float
    weight_offset: float
    is_centered: bool
    multiplier: float
    dtype: torch.dtype | None
    passes_input: bool


class _Outputs(NamedTuple):
    y: Tensor
    statistics: Tensor
    """Each row's inverse RMS, and below them LayerNorm's means."""


_ALL = ("x", "norm_weight", "norm_bias", "statistics")


class _Normalization(Block[_Inputs, _Outputs]):
    inputs, outputs, addend, has_skip = _Inputs, _Outputs, "residual", True
    reads: ClassVar = {"x": _ALL, "norm_weight": _ALL, "norm_bias": _ALL, "residual": ()}

    def check(self, given: _Inputs) -> None:
        check_tensor(_OPERATION, "x", given.x, FLOAT_DTYPES)
        check_norm(_OPERATION, given)
        check_dtype(_OPERATION, "dtype", given.dtype or given.x.dtype, FLOAT_DTYPES)
        check_residual(_OPERATION, given.residual, given.x.shape)

    def sizes(self, given: _Inputs) -> torch.Size:
        return given.x.shape

    def allocate(self, given: _Inputs, sizes: torch.Size) -> _Outputs:
        x, statistics = given.x, (2 if given.is_centered else 1, math.prod(sizes[:-1]))
        return _Outputs(
            x.new_empty(size=sizes, dtype=sum_dtype(given.residual, given.dtype or x.dtype)),
            x.new_empty(size=statistics, dtype=torch.float32),
        )

    def forward(self, given: _Inputs, sizes: torch.Size, out: _Outputs) -> CoreCall:
        x, residual = as_padded_matrix(given.x), core_residual(given.residual, given.multiplier)
        return partial(
            _core.norm_forward, host, x, core_norm(given), out.statistics, residual, out.y
        )

    def backward(
        self, given: _Inputs, sizes: torch.Size, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        gradient, skip = incoming
        return partial(
            _core.norm_backward,
            host,
            as_padded_matrix(given.x),
            core_norm(given),
            out.statistics.contiguous(),
            (as_padded_matrix(gradient), given.multiplier, aligned(skip)),
            (gradients.x, gradients.norm_weight, gradients.norm_bias),
        )


_NORMALIZATION = _Normalization(_OPERATION)


def normalize(
    x: Tensor,
    norm: Norm,
    *,
    dtype: torch.dtype | None = None,
    residual: Residual | None = None,
    passes_input: bool = False,
) -> tuple[Tensor, ...]:
    """norm(x) or its sum with a residual, then with `passes_input` x again, as in `project`.

    `dtype` is that of norm(x), and by default that of `x`. It saves `x` and the rows' statistics.
    """
    weight, epsilon, weight_offset, bias, is_centered = norm
    addend, multiplier = residual or NO_RESIDUAL
    passes = passes_input and can_pass(x)
    options = epsilon, weight_offset, is_centered, multiplier, dtype, passes
    out = _NORMALIZATION(_Inputs(x, weight, bias, addend, *options))
    if passes:
        return tuple(out)
    return (out, x) if passes_input else (out,)
