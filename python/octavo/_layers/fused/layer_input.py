"""What projections and MLPs have in common: an input that is normalized, cast and saved once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._bridge.autograd import may_need_gradient, output_dtype
from octavo._bridge.block import Block, Inputs, Outputs
from octavo._bridge.checks import FLOAT_DTYPES, PLAIN_TYPES, check_dtype, check_tensor, one_of
from octavo._bridge.strides import as_aligned_rows, as_rows
from octavo._layers.fused.operands import Norm, aligned, check_norm, core_norm
from octavo._layers.recipe import check_recipe
from octavo._layers.weight import FrozenWeight, Weight, tensors_of

#: The name by which users know these layers, for errors.
OPERATION = "linear"

#: What a norm's gradients read, and what casts X again.
NORM_READS = ("x", "norm_weight", "norm_bias", "scales")
#: Among a gradient's reads: X in 16 bits, as an adapter's first factor multiplies it.
INPUT_VALUES = "the input's values"


class LayerBlock(Block[Inputs, Outputs]):
    """Its inputs have `x`, `amax_limit` and a flat norm and residual. Its outputs have `codes`."""

    addend, has_skip = "residual", True

    def kept(self, read: set[str], given: set[str]) -> set[str]:
        if INPUT_VALUES in read or ("codes" in read and "codes" not in given):
            return read.union(NORM_READS)
        return read if "epsilon" in given else read - {"x"}


def check_input(given: Any) -> None:
    check_recipe(OPERATION, given.recipe)
    check_tensor(OPERATION, "x", given.x, FLOAT_DTYPES)
    check_dtype(OPERATION, "dtype", given.dtype, FLOAT_DTYPES)
    if given.epsilon is not None:
        check_norm(OPERATION, given)
    elif given.passes_input:
        raise ValueError(
            f"octavo.{OPERATION}: passes_input is set, but only a norm's gradient can add the "
            "gradient of the passed input; use x itself"
        )


def check_counts(weights: int, biases: int, allowed: tuple[int, ...]) -> None:
    if weights not in allowed or biases != weights:
        raise ValueError(
            f"octavo.{OPERATION}: {weights} weights came with {biases} biases, but there must be "
            f"{one_of(allowed)} of each; pass None for a missing bias"
        )


def product_dtype(x: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """The first step of a call, so it also refuses what the others couldn't even ask."""
    if type(x) not in PLAIN_TYPES:
        check_tensor(OPERATION, "x", x, FLOAT_DTYPES)
    return dtype or output_dtype(x)


def flat_weights(weights: Sequence[Any]) -> tuple[Any, Any, float | None]:
    """The tensors, the frozen scales and the `amax_limit`. All weights are frozen, or none is."""
    if not isinstance(weights[0], FrozenWeight):
        return tuple(weights), (None,) * len(weights), None
    if any(each is not None and each.input_scale is not None for each in weights):
        raise ValueError(
            f"octavo.{OPERATION}: a frozen weight has a static input scale, but a fused block "
            "scales its inputs itself; call that layer on its own"
        )
    codes, scales = zip(*map(tensors_of, weights), strict=True)
    return codes, scales, weights[0].amax_limit


def as_weight(tensor: Tensor, scale: Tensor | None) -> Weight:
    """Undoes `flat_weights` for the checks, which read no granularity."""
    return tensor if scale is None else FrozenWeight(tensor, scale, "tensor")


def _any_needs_gradient(tensors: Sequence[object]) -> bool:
    for tensor in tensors:  # noqa: SIM110 - a generator takes twice the host time
        if isinstance(tensor, Tensor) and may_need_gradient(tensor):
            return True
    return False


def plan_saving(
    x: Tensor, norm: Norm | None, readers: Sequence[Weight | None], is_kept: bool
) -> tuple[bool, bool]:
    """Whether a dW reads X, and whether it casts X again, from an x that is saved anyway."""
    if not _any_needs_gradient(readers):
        return False, False
    return True, is_kept or (norm is not None and _any_needs_gradient((x, norm.weight, norm.bias)))


def forward_input(given: Any) -> Any:
    if given.epsilon is None:
        return as_rows(given.x), None, given.amax_limit, None
    return as_aligned_rows(given.x), core_norm(given), given.amax_limit, None


def backward_input(given: Any, gradients: Any, skip: Tensor | None) -> Any:
    if given.x is None:
        return gradients.x, None
    if given.epsilon is None:
        return gradients.x, (as_rows(given.x), None, None, None, None)
    of_norm = gradients.norm_weight, gradients.norm_bias, aligned(skip)
    return gradients.x, (as_aligned_rows(given.x), core_norm(given), *of_norm)
