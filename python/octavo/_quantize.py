"""Casting to FP8."""

import math

import torch
from torch import Tensor

from octavo import _core, _granularity, _host
from octavo._checks import FLOAT_DTYPES, FP8_DTYPES, check_dtype, check_matrices, check_tensor
from octavo._granularity import Granularity
from octavo._layout import as_stack, empty_codes
from octavo._operator import operator
from octavo._quantized import Quantized


def _outputs(x: Tensor, granularity: str, dtype: torch.dtype, *_: object) -> tuple[Tensor, Tensor]:
    shape = _granularity.scale_shape(x.shape, _granularity.BY_NAME[granularity])
    if granularity == "row_tile":
        # A product reads one tile's scales for many rows at a time, so those lie together.
        scale = x.new_empty(size=(shape[-1], *shape[:-1]), dtype=torch.float32).movedim(0, -1)
    else:
        scale = x.new_empty(size=shape, dtype=torch.float32)
    return empty_codes(x, x.shape, dtype), scale


@operator(
    "quantize(Tensor x, str granularity, ScalarType dtype, bool power_of_two, Tensor? scale, "
    "float amax_limit) -> (Tensor, Tensor)",
    _outputs,
)
def _quantize(
    x: Tensor,
    granularity: str,
    dtype: torch.dtype,
    power_of_two: bool,
    given_scale: Tensor | None,
    amax_limit: float,
) -> tuple[Tensor, Tensor]:
    data, scale = _outputs(x, granularity, dtype)
    if given_scale is not None:
        # A copy, because callers go on to update their scale in place.
        scale.copy_(given_scale.detach())
    _core.quantize(
        _host,
        as_stack(x),
        data,
        scale,
        _granularity.IN_CORE[granularity],
        power_of_two,
        amax_limit,
        given_scale is not None,
    )
    return data, scale


def quantize_rows_into(x: Tensor, codes: Tensor) -> Tensor:
    """Casts as "rowwise" does, into codes whose rows are aligned. Returns the scales."""
    scale = x.new_empty(size=(*x.shape[:-1], 1), dtype=torch.float32)
    _core.quantize(_host, x, codes, scale, _granularity.IN_CORE["row"], True, math.inf, False)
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
    """A given scale, checked against the granularity of that name."""
    if isinstance(scale, int | float):
        check_scale_number(operation, scale, argument)
        return x.new_full((), scale, dtype=torch.float32)
    check_tensor(operation, argument, scale, (torch.float32,))
    granularity = _granularity.BY_NAME[name]
    wanted = _granularity.scale_shape(x.shape, granularity)
    if scale.dim() > 0 and scale.shape != wanted:
        raise ValueError(
            f"octavo.{operation}: {argument} has the shape {list(scale.shape)}, but x of "
            f"{list(x.shape)} with granularity {granularity!r} needs {list(wanted)}"
        )
    if scale.device != x.device:
        raise ValueError(
            f"octavo.{operation}: {argument} is on {scale.device}, but the data is on {x.device}; "
            "move them to one device"
        )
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
    name = _granularity.name_of("quantize", granularity)
    check_tensor("quantize", "x", x, FLOAT_DTYPES)
    check_matrices("quantize", "x", x)
    check_dtype("quantize", "dtype", dtype, FP8_DTYPES)
    given = None if scale is None else scale_tensor("quantize", x, name, scale)
    if not isinstance(amax_limit, int | float | None):
        kind = type(amax_limit).__name__
        raise TypeError(f"octavo.quantize: amax_limit is a {kind}, but must be a number or None")
    limit = math.inf if amax_limit is None else float(amax_limit)
    return Quantized(*_quantize(x, name, dtype, bool(power_of_two), given, limit), granularity)
