"""Rounding to FP8 and back, with autograd. Through a bare cast, gradients would be FP8 too."""

import math
from typing import Any

import torch
from torch import Tensor

from octavo._bridge.checks import FLOAT_DTYPES, FP8_DTYPES, check_dtype, check_tensor, wrong_type
from octavo._ops.quantize import check_scale_number
from octavo._ops.quantized import check_scale_device


def round_trip(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The form that the rewriter matches. Its codes are those of `quantize` with that scale."""
    largest = torch.finfo(dtype).max
    clamped = (x.float() * (1 / scale)).clamp(-largest, largest)
    codes = clamped.masked_fill(x.isinf(), math.nan).to(dtype)
    values = codes.float() * scale
    # If a Function's last operation returns its operand, PyTorch 2.11 compiles a gradient of zero.
    return values if x.dtype == torch.float32 else values.to(x.dtype)


class _RoundValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return round_trip(x, scale, dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient, None, None


class _RoundGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
        # Callers go on to update their scale in place.
        ctx.save_for_backward(scale.clone())
        ctx.dtype = dtype
        # Autograd would refuse any later operation in place on `y` itself. Compilers drop the copy.
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (scale,) = ctx.saved_tensors
        return round_trip(gradient, scale, ctx.dtype), None, None


def _checked_scale(
    operation: str, name: str, x: Tensor, scale: Tensor | float, dtype: torch.dtype
) -> Tensor:
    """Checks all the arguments, and returns the scale as a float32 tensor outside autograd."""
    check_tensor(operation, name, x, FLOAT_DTYPES)
    check_dtype(operation, "dtype", dtype, FP8_DTYPES)
    if isinstance(scale, int | float):
        check_scale_number(operation, scale)
        # With `full`, PyTorch would compile again for each number.
        return torch.ones((), dtype=torch.float32, device=x.device) * scale
    if not isinstance(scale, Tensor):
        raise wrong_type(operation, "scale", scale, "a number or a tensor")
    check_tensor(operation, "scale", scale, FLOAT_DTYPES)
    axes = zip(reversed(scale.shape), reversed(x.shape), strict=False)
    if scale.dim() > x.dim() or any(length != 1 and length != whole for length, whole in axes):
        raise ValueError(
            f"octavo.{operation}: scale has the shape {list(scale.shape)}, but must broadcast to "
            f"that of {name}, {list(x.shape)}; for a scale of each block, view {name} as blocks"
        )
    check_scale_device(operation, "scale", scale, name, x)
    return scale.detach().float()


def fake_quantize(
    x: Tensor, scale: Tensor | float, dtype: torch.dtype = torch.float8_e4m3fn
) -> Tensor:
    """Rounds `x` to FP8 codes times `scale`, and returns those values in its own dtype.

    Finite values beyond the range saturate, and an infinity becomes NaN. The gradient passes as it
    is, even where a value saturates, and `scale` gets none. Unlike in `dequantize`, a code times
    `scale` that is beyond the dtype of `x` becomes an infinity.

    Args:
        x: Any tensor in float32, float16 or bfloat16.
        scale: A positive number, or a tensor that broadcasts to the shape of `x`.
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
    """
    scale = _checked_scale("graph.fake_quantize", "x", x, scale, dtype)
    rounded: Tensor = _RoundValues.apply(x, scale, dtype)  # type: ignore[no-untyped-call]
    return rounded


def fake_quantize_gradient(
    y: Tensor, scale: Tensor | float, dtype: torch.dtype = torch.float8_e5m2
) -> Tensor:
    """Returns the values of `y`, and rounds their gradient as `fake_quantize` would."""
    scale = _checked_scale("graph.fake_quantize_gradient", "y", y, scale, dtype)
    same: Tensor = _RoundGradient.apply(y, scale, dtype)  # type: ignore[no-untyped-call]
    return same
