"""The operators of the dense product, which `matmul` and rewritten graphs call."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.checks import FP8_DTYPES
from octavo._bridge.operator import operator
from octavo._bridge.strides import as_padded_rows, as_stack, empty_codes
from octavo._ops import granularities


class Arguments(NamedTuple):
    """The result is `activation(a @ b + bias + residual)`, quantized if there is an `out_scale`."""

    a: Tensor
    b: Tensor
    out_dtype: torch.dtype
    a_scale: Tensor
    a_granularity: str
    b_scale: Tensor
    b_granularity: str
    bias: Tensor | None = None
    fast_accumulation: bool = False
    residual: Tensor | None = None
    activation: str | None = None
    out_scale: Tensor | None = None
    finds_amax: bool = False  # of the result before `out_scale`, as a second output
    saturates_infinities: bool = False  # in an FP8 result, where they would get a NaN code


def _allocate(given: Arguments) -> list[Tensor]:
    a, dtype = given.a, given.out_dtype
    shape = *a.shape[:-1], given.b.shape[-1]
    out = empty_codes(a, shape, dtype) if dtype in FP8_DTYPES else a.new_empty(shape, dtype=dtype)
    return [out, a.new_empty((), dtype=torch.float32)] if given.finds_amax else [out]


@operator(
    "matmul(Tensor a, Tensor b, ScalarType out_dtype, Tensor a_scale, str a_granularity, "
    "Tensor b_scale, str b_granularity, Tensor? bias, bool fast_accumulation, Tensor? residual, "
    "str? activation, Tensor? out_scale, bool finds_amax, "
    "bool saturates_infinities=False) -> Tensor[]",
    lambda *arguments: _allocate(Arguments(*arguments)),
    multiply_adds=lambda a, b, *_: a.numel() * b.shape[-1],
)
def multiply(*arguments: Any) -> list[Tensor]:
    given = Arguments(*arguments)
    outputs = _allocate(given)
    _core.matmul(
        host,
        as_stack(given.a),
        as_stack(given.a_scale),
        granularities.IN_CORE[given.a_granularity],
        as_stack(given.b),
        as_stack(given.b_scale),
        granularities.IN_CORE[given.b_granularity],
        given.bias,
        outputs[0],
        given.fast_accumulation,
        None if given.residual is None else as_padded_rows(as_stack(given.residual)),
        None if given.activation is None else _core.Activation[given.activation],
        given.out_scale,
        outputs[1] if given.finds_amax else None,
        given.saturates_infinities,
    )
    return outputs


def _aligned_like(codes: Tensor) -> Tensor:
    return empty_codes(codes, codes.shape, codes.dtype)


@operator("align_rows(Tensor codes) -> Tensor", _aligned_like)
def align_rows(codes: Tensor) -> Tensor:
    """A copy of FP8 matrices of any strides that a product reads in place."""
    out = _aligned_like(codes)
    _core.copy_codes(host, as_stack(codes), out)
    return out
