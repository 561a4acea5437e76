"""The norm that a block may begin with, and the residual sum that it may end with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge.checks import FLOAT_DTYPES, check_tensor
from octavo._bridge.strides import as_aligned_rows, as_padded_matrix


class Norm(NamedTuple):
    """(x - mean) / sqrt(variance + epsilon) * (weight_offset + weight) + bias, rounded once."""

    weight: Tensor | None
    """Without one there is no offset either. It and the bias have any float dtypes."""
    epsilon: float
    weight_offset: float = 0.0
    bias: Tensor | None = None
    is_centered: bool = False
    """LayerNorm. In RMSNorm the mean counts as zero."""


class Residual(NamedTuple):
    """Makes a block's result x + multiplier * y, rounded once to the promoted dtype."""

    x: Tensor
    multiplier: float = 1.0


#: What a block's inputs hold in place of each. An epsilon of None says that there is no norm.
NO_NORM = None, None, 0.0, None, False
NO_RESIDUAL = None, 1.0


def suits_kernels(features: int, most: int) -> bool:
    return 0 < features <= most and features % _core.FUSED_WIDTH_MULTIPLE == 0


def can_fuse_rows(features: int) -> bool:
    """Whether the kernels that normalize, gather and sum rows take this width."""
    return suits_kernels(features, _core.MAX_NORM_FEATURES)


def _suits_norm(parameter: Tensor | None, features: int) -> bool:
    return parameter is None or (parameter.shape == (features,) and parameter.dtype in FLOAT_DTYPES)


def can_fuse_norm(x: Tensor, norm: Norm) -> bool:
    """If not, the caller runs its own norm."""
    features = x.shape[-1] if x.ndim > 0 else 0
    return (
        can_fuse_rows(features)
        and x.dtype in FLOAT_DTYPES
        and _suits_norm(norm.weight, features)
        and _suits_norm(norm.bias, features)
    )


def check_norm(operation: str, given: Any) -> None:
    """For a block's inputs, whose `x` is a tensor."""
    x, parameters = given.x, {"weight": given.norm_weight, "bias": given.norm_bias}
    for name, parameter in parameters.items():
        if parameter is not None:
            check_tensor(operation, f"the norm's {name}", parameter, FLOAT_DTYPES)
    if not can_fuse_norm(x, Norm(given.norm_weight, given.epsilon, bias=given.norm_bias)):
        weight, bias = (None if each is None else list(each.shape) for each in parameters.values())
        raise ValueError(
            f"octavo.{operation}: x is {list(x.shape)}, the norm's weight is {weight} and its bias "
            f"is {bias}, but they must share a width of at most {_core.MAX_NORM_FEATURES} that "
            f"{_core.FUSED_WIDTH_MULTIPLE} divides; apply the norm first"
        )


def check_residual(operation: str, residual: Tensor | None, shape: Sequence[int]) -> None:
    if residual is None:
        return
    check_tensor(operation, "the residual", residual, FLOAT_DTYPES)
    if residual.shape != shape:
        raise ValueError(
            f"octavo.{operation}: the residual is {list(residual.shape)}, but must have the "
            f"result's shape, {list(shape)}; expand it, or add it afterwards"
        )


def sum_dtype(residual: Tensor | None, dtype: torch.dtype) -> torch.dtype:
    return dtype if residual is None else torch.promote_types(residual.dtype, dtype)


def aligned(x: Tensor | None) -> Tensor | None:
    return None if x is None else as_aligned_rows(x)


def core_norm(given: Any) -> Any:
    weight, bias = aligned(given.norm_weight), aligned(given.norm_bias)
    return weight, bias, given.epsilon, given.weight_offset, given.is_centered


def core_residual(x: Tensor | None, multiplier: float) -> tuple[Tensor, float] | None:
    return None if x is None else (as_padded_matrix(x), multiplier)
