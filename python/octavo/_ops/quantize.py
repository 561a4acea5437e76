"""Casting to FP8."""

import math

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.checks import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    check_dtype,
    check_matrices,
    check_tensor,
    wrong_type,
)
from octavo._bridge.operator import operator
from octavo._bridge.strides import as_stack, empty_codes
from octavo._ops import granularities
from octavo._ops.granularities import Granularity
from octavo._ops.quantized import Quantized, check_scale_device, check_scale_shape


def allocate(x: Tensor, granularity: str, dtype: torch.dtype, *_: object) -> tuple[Tensor, Tensor]:
    shape = granularities.scale_shape(x.shape, granularities.BY_NAME[granularity])
    if granularity == "row_tile":
        # Column-major, because a product reads one tile's scales for many rows at a time.
        scale = x.new_empty(size=(shape[-1], *shape[:-1]), dtype=torch.float32).movedim(0, -1)
    else:
        scale = x.new_empty(size=shape, dtype=torch.float32)
    return empty_codes(x, x.shape, dtype), scale


@operator(
    "quantize(Tensor x, str granularity, ScalarType dtype, bool power_of_two, Tensor? scale, "
    "float amax_limit) -> (Tensor, Tensor)",
    allocate,
)
def _quantize(
    x: Tensor,
    granularity: str,
    dtype: torch.dtype,
    power_of_two: bool,
    given_scale: Tensor | None,
    amax_limit: float,
) -> tuple[Tensor, Tensor]:
    data, scale = allocate(x, granularity, dtype)
    if given_scale is not None:
        # A copy, because callers go on to update their scale in place.
        scale.copy_(given_scale.detach())
    _core.quantize(
        host,
        as_stack(x),
        data,
        scale,
        granularities.IN_CORE[granularity],
        power_of_two,
        amax_limit,
        given_scale is not None,
    )
    return data, scale


def quantize_rows_into(x: Tensor, codes: Tensor) -> Tensor:
    """Casts as "rowwise" does, into codes whose rows are aligned. Returns the scales."""
    scale = x.new_empty(size=(*x.shape[:-1], 1), dtype=torch.float32)
    _core.quantize(host, x, codes, scale, granularities.IN_CORE["row"], True, math.inf, False)
    return scale


def check_scale_number(operation: str, scale: float, argument: str = "scale") -> None:
    if not 2.0**-126 <= scale <= torch.finfo(torch.float32).max:
        raise ValueError(
            f"octavo.{operation}: {argument} is {scale}, but must be positive and in "
            "float32's range"
        )


def scale_tensor(
    operation: str, x: Tensor, name: str, scale: Tensor | float, argument: str = "scale"
) -> Tensor:
    """The caller's scale as a tensor, checked against the granularity called `name`."""
    if isinstance(scale, int | float):
        check_scale_number(operation, scale, argument)
        return x.new_full((), scale, dtype=torch.float32)
    check_tensor(operation, argument, scale, (torch.float32,))
    if scale.dim() > 0:
        check_scale_shape(operation, argument, scale, "x", x, granularities.BY_NAME[name])
    check_scale_device(operation, argument, scale, "the data", x)
    return scale


def quantize(
    x: Tensor,
    granularity: Granularity = "row",
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    power_of_two: bool = False,
    scale: Tensor | float | None = None,
    amax_limit: float | None = None,
) -> Quantized:
    """Casts `x` of [..., rows, columns] to FP8, without autograd.

    Args:
        x: Any view in float32, float16 or bfloat16. A transposed one is read in place.
        granularity: What shares a scale: "tensor", "row", "column", (1, 128), (128, 1) or
            (128, 128).
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        power_of_two: Rounds each scale up to a power of two.
        scale: Used instead of finding scales: float32 in the result's shape, or one number.
        amax_limit: Caps each group's largest magnitude. Values beyond it saturate.
    """
    name = granularities.name_of("quantize", granularity)
    check_tensor("quantize", "x", x, FLOAT_DTYPES)
    check_matrices("quantize", "x", x)
    check_dtype("quantize", "dtype", dtype, FP8_DTYPES)
    given = None if scale is None else scale_tensor("quantize", x, name, scale)
    if not isinstance(amax_limit, int | float | None):
        raise wrong_type("quantize", "amax_limit", amax_limit, "a number or None")
    limit = math.inf if amax_limit is None else float(amax_limit)
    return Quantized(*_quantize(x, name, dtype, bool(power_of_two), given, limit), granularity)
