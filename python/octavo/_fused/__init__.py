"""Several layers, and the norm and the gate around them, in one call of the core for each pass."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._checks import FLOAT_DTYPES, check_choice, check_tensor, one_of
from octavo._engine import may_need_gradient, output_dtype
from octavo._fused import formula
from octavo._fused.signature import MOST_LAYERS, Settings
from octavo._linear import frozen_linear, linear
from octavo._recipe import check_recipe
from octavo._weight import FrozenWeight, Weight, check_layer, check_weight

__all__ = [
    "ACTIVATIONS",
    "Norm",
    "can_fuse_gate",
    "can_fuse_norm",
    "can_fuse_rows",
    "check_activation",
    "gated_mlp",
    "project",
    "squared_relu_mlp",
]

# The name by which users know these layers, for errors.
_OPERATION = "linear"

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": functools.partial(torch.nn.functional.gelu, approximate="tanh"),
}


class Norm(NamedTuple):
    """RMSNorm: x / sqrt(mean(x²) + epsilon) * (weight_offset + weight), rounded once."""

    weight: Tensor
    epsilon: float
    weight_offset: float = 0.0


def check_activation(operation: str, activation: object) -> None:
    check_choice(operation, "activation", activation, ACTIVATIONS)


def _suits_kernels(features: int, most: int) -> bool:
    return 0 < features <= most and features % _core.FUSED_WIDTH_MULTIPLE == 0


def can_fuse_gate(hidden_features: int) -> bool:
    """If not, `gated_mlp` runs its activation in PyTorch."""
    return _suits_kernels(hidden_features, _core.MOST_GATED_FEATURES)


def can_fuse_rows(features: int) -> bool:
    """Whether the kernels that normalize, gather and sum rows take this width."""
    return _suits_kernels(features, _core.MOST_NORM_FEATURES)


def can_fuse_norm(x: Tensor, weight: Tensor) -> bool:
    """If not, the caller runs its own norm."""
    return (
        x.dtype == weight.dtype
        and weight.dim() == 1
        and x.shape[-1:] == weight.shape
        and can_fuse_rows(weight.shape[0])
    )


def _check_input(x: Tensor, norm: Norm | None, recipe: str) -> None:
    check_recipe(_OPERATION, recipe)
    check_tensor(_OPERATION, "x", x, FLOAT_DTYPES)
    if norm is None:
        return
    check_tensor(_OPERATION, "the norm's weight", norm.weight, FLOAT_DTYPES)
    if not can_fuse_norm(x, norm.weight):
        raise ValueError(
            f"octavo.{_OPERATION}: x is {x.dtype} of {list(x.shape)} and the norm's weight is "
            f"{norm.weight.dtype} of {list(norm.weight.shape)}, but they must share a dtype and a "
            f"width of at most {_core.MOST_NORM_FEATURES} that {_core.FUSED_WIDTH_MULTIPLE} "
            "divides; apply the norm first"
        )


def _check_counts(weights: int, biases: int, allowed: tuple[int, ...]) -> None:
    if weights not in allowed or biases != weights:
        raise ValueError(
            f"octavo.{_OPERATION}: {weights} weights came with {biases} biases, but there must be "
            f"{one_of(allowed)} of each; pass None for a missing bias"
        )


def _run(
    x: Tensor,
    weights: Sequence[Any],
    biases: Sequence[Tensor | None],
    norm: Norm | None,
    activation: str | None,
    recipe: str,
) -> tuple[Tensor, ...]:
    """The weights are all tensors or None, or all frozen with one bound on the input."""
    absent = (None,) * (MOST_LAYERS - len(weights))
    scales: tuple[Tensor | None, ...] = (None,) * MOST_LAYERS
    amax_limit = None
    if isinstance(weights[0], FrozenWeight):
        amax_limit, scales = weights[0].amax_limit, (*(each.scale for each in weights), *absent)
        weights = [each.codes for each in weights]
    norm_weight, epsilon, weight_offset = (None, 0.0, 0.0) if norm is None else norm
    readers = weights if activation is None else weights[:2]
    return formula.apply(
        *(x, norm_weight, *weights, *absent, *biases, *absent),
        *Settings(recipe, activation, float(epsilon), float(weight_offset), amax_limit),
        output_dtype(x),
        scales[0] is None and any(each is not None and may_need_gradient(each) for each in readers),
        *scales,
    )


def project(
    x: Tensor,
    weights: Sequence[Weight],
    biases: Sequence[Tensor | None],
    *,
    norm: Norm | None,
    recipe: str,
) -> tuple[Tensor, ...]:
    """One to three linear layers of the same input, which is cast once and saved once."""
    _check_input(x, norm, recipe)
    _check_counts(len(weights), len(biases), (1, 2, 3))
    for weight, bias in zip(weights, biases, strict=True):
        check_layer(_OPERATION, x.shape, weight, bias)
    return _run(x, weights, biases, norm, None, recipe)[: len(weights)]


def gated_mlp(
    x: Tensor,
    weights: Sequence[Weight],
    biases: Sequence[Tensor | None],
    *,
    norm: Norm | None,
    activation: str,
    recipe: str,
) -> Tensor:
    """down(activation(gate(x)) * up(x)), with the parameters in the order gate, up, down."""
    _check_input(x, norm, recipe)
    _check_counts(len(weights), len(biases), (3,))
    check_activation(_OPERATION, activation)
    gate, up, down = weights
    check_layer(_OPERATION, x.shape, gate, biases[0])
    check_layer(_OPERATION, x.shape, up, biases[1])
    check_weight(_OPERATION, "weight", down)
    hidden_features = gate.shape[0]
    if up.shape[0] != hidden_features or down.shape[1:] != (hidden_features,):
        raise ValueError(
            f"octavo.{_OPERATION}: the weights are {[list(weight.shape) for weight in weights]}, "
            "but gate's and up's must be [hidden_features, in_features], and down's "
            "[out_features, hidden_features]"
        )
    check_layer(_OPERATION, (hidden_features,), down, biases[2])
    if can_fuse_gate(hidden_features):
        return _run(x, weights, biases, norm, activation, recipe)[2]
    gated, upped = _run(x, weights[:2], biases[:2], norm, None, recipe)[:2]
    hidden = ACTIVATIONS[activation](gated) * upped
    if isinstance(down, FrozenWeight):
        return frozen_linear(hidden, down, biases[2])
    return linear(hidden, down, biases[2], recipe=recipe)


def squared_relu_mlp(
    x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """The dense `relu2_mlp`, whose arguments it has checked, if `can_fuse_gate` holds."""
    (up, down), (up_bias, down_bias) = weights, biases
    *_, y, counts = _run(x, (up, None, down), (up_bias, None, down_bias), None, "relu2", "rowwise")
    return y, counts
