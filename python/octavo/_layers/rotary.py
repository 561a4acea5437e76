"""The norms of attention's q and k with their rotary embedding, in one pass each way."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.block import Block
from octavo._bridge.checks import FLOAT_DTYPES, check_dtype, check_tensor
from octavo._bridge.fields import Flat
from octavo._bridge.replay import CoreCall

_OPERATION = "rotate_heads"


class HeadNorm(NamedTuple):
    """n * (weight_offset + weight) + bias, where n is x over its root mean square."""

    weight: Tensor | None
    """[head size], or [heads, head size] or as many in a vector. So is the bias."""
    epsilon: float
    weight_offset: float = 0.0
    bias: Tensor | None = None
    is_centered: bool = False
    """Whether the mean is subtracted first, as in LayerNorm."""


class _Rotated(NamedTuple):
    ys: tuple[Tensor, Tensor | None]


class _RotaryInputs(NamedTuple):
    xs: tuple[Tensor, Tensor | None]
    cos: Tensor | None
    sin: Tensor | None
    pairs: bool
    half_tables: bool
    dtype: torch.dtype | None


class _NormalizedInputs(NamedTuple):
    xs: tuple[Tensor, Tensor | None]
    norm_weights: tuple[Tensor | None, Tensor | None]
    biases: tuple[Tensor | None, Tensor | None]
    cos: Tensor | None
    sin: Tensor | None
    epsilons: tuple[float | None, float | None]
    """None for a tensor that has no norm."""
    weight_offsets: tuple[float, float]
    centered: tuple[bool, bool]
    over_all_heads: bool
    pairs: bool
    half_tables: bool
    dtype: torch.dtype | None


_Inputs = TypeVar("_Inputs", _RotaryInputs, _NormalizedInputs)


def _rotation(given: _RotaryInputs | _NormalizedInputs) -> Any:
    return None if given.cos is None else (given.cos, given.sin, given.pairs, given.half_tables)


def _norm(given: _NormalizedInputs, i: int) -> Any:
    if (epsilon := given.epsilons[i]) is None:
        return None
    weight, bias = given.norm_weights[i], given.biases[i]
    return weight, bias, epsilon, given.weight_offsets[i], given.centered[i]


class _HeadsBlock(Block[_Inputs, _Rotated]):
    outputs, results = _Rotated, ("ys",)

    def check(self, given: _Inputs) -> None:
        q, k = given.xs
        check_tensor(_OPERATION, "q", q, FLOAT_DTYPES)
        if k is not None:
            check_tensor(_OPERATION, "k", k, FLOAT_DTYPES)
        if given.cos is not None or given.sin is not None:
            check_tensor(_OPERATION, "cos", given.cos, FLOAT_DTYPES)
            check_tensor(_OPERATION, "sin", given.sin, FLOAT_DTYPES)
        if given.dtype is not None:
            check_dtype(_OPERATION, "dtype", given.dtype, FLOAT_DTYPES)

    def sizes(self, given: _Inputs) -> None:
        """The core reads them from the tensors."""

    def allocate(self, given: _Inputs, sizes: None) -> _Rotated:
        q, k = given.xs
        k_result = None if k is None else k.new_empty(size=k.shape, dtype=given.dtype)
        return _Rotated((q.new_empty(size=q.shape, dtype=given.dtype), k_result))


class _Rotary(_HeadsBlock[_RotaryInputs]):
    """Without a norm the map is linear, so its backward pass needs only the tables."""

    inputs = _RotaryInputs
    reads: ClassVar = {"xs": ("cos", "sin")}

    def forward(self, given: _RotaryInputs, sizes: None, out: _Rotated) -> CoreCall:
        tensors: Any = [(x, None, out.ys[i]) for i, x in enumerate(given.xs) if x is not None]
        return partial(_core.rotary_forward, host, tuple(tensors), _rotation(given), False)

    def backward(
        self,
        given: _RotaryInputs,
        sizes: None,
        out: _Rotated,
        incoming: Flat,
        gradients: _RotaryInputs,
    ) -> CoreCall:
        tensors = tuple(
            (None, None, gradient, gradients.xs[i], None, None)
            for i, gradient in enumerate(incoming)
            if gradient is not None
        )
        return partial(_core.rotary_backward, host, tensors, _rotation(given), False)


class _NormalizedRotary(_HeadsBlock[_NormalizedInputs]):
    inputs = _NormalizedInputs
    reads: ClassVar = dict.fromkeys(
        ("xs", "norm_weights", "biases"), ("xs", "norm_weights", "biases", "cos", "sin")
    )

    def forward(self, given: _NormalizedInputs, sizes: None, out: _Rotated) -> CoreCall:
        tensors: Any = tuple(
            (x, _norm(given, i), out.ys[i]) for i, x in enumerate(given.xs) if x is not None
        )
        return partial(_core.rotary_forward, host, tensors, _rotation(given), given.over_all_heads)

    def backward(
        self,
        given: _NormalizedInputs,
        sizes: None,
        out: _Rotated,
        incoming: Flat,
        gradients: _NormalizedInputs,
    ) -> CoreCall:
        xs, weights, biases = gradients.xs, gradients.norm_weights, gradients.biases
        tensors = tuple(
            (given.xs[i], _norm(given, i), gradient, xs[i], weights[i], biases[i])
            for i, gradient in enumerate(incoming)
            if gradient is not None
        )
        return partial(_core.rotary_backward, host, tensors, _rotation(given), given.over_all_heads)


_ROTARY = _Rotary("rotary", _OPERATION)
_NORMALIZED_ROTARY = _NormalizedRotary("normalized_rotary", _OPERATION)
_ABSENT_NORM: Any = (None, None, 0.0, None, False)


def can_rotate(head_size: int, rotary_size: int, heads: int, over_all_heads: bool) -> bool:
    """Whether `rotate_heads` takes such heads, which it does alike in halves and in pairs.

    `heads` is the larger number, of q's and k's.
    """
    return _core.can_rotate(head_size, rotary_size, heads, over_all_heads)


def _fields_of(norm: HeadNorm | None) -> Any:
    """By name, so that the norm of any other block serves as well."""
    if norm is None:
        return _ABSENT_NORM
    return norm.weight, norm.epsilon, norm.weight_offset, norm.bias, norm.is_centered


def rotate_heads(
    xs: Sequence[Tensor],
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    norms: Sequence[HeadNorm | None] = (None, None),
    over_all_heads: bool = False,
    pairs: bool = False,
    half_tables: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, ...]:
    """Normalizes and rotates q and k in float32. The results are contiguous, and rounded once.

    Args:
        xs: one or two tensors of [batch, tokens, heads, head size], with any strides.
        cos: [batch or 1, tokens, R], or None for no rotation. Features from R on pass through.
        sin: like `cos`.
        norms: one for each of `xs`, or None.
        over_all_heads: whether a norm spans all heads of a token, and not each by itself.
        pairs: whether features 2i and 2i + 1 are partners, and not i and i + R / 2.
        half_tables: whether the tables have R / 2 entries, one for both partners.
        dtype: of the results; by default that of each of `xs`.
    """
    count = len(xs)
    if not 1 <= count <= 2 or len(norms) < count:
        raise ValueError(
            f"octavo.{_OPERATION}: it got {count} tensors and {len(norms)} norms, but takes one "
            "or two tensors, with a norm or None for each"
        )
    learns = getattr(cos, "requires_grad", False) or getattr(sin, "requires_grad", False)
    if learns and torch.is_grad_enabled():
        raise ValueError(
            f"octavo.{_OPERATION}: cos or sin requires a gradient, but the tables get none; "
            "detach them, or rotate in plain PyTorch"
        )
    q_and_k = xs[0], xs[1] if count == 2 else None
    q_norm, k_norm = norms[0], norms[1] if count == 2 else None
    if q_norm is None and k_norm is None:
        ys = _ROTARY(_RotaryInputs(q_and_k, cos, sin, pairs, half_tables, dtype))
    else:
        fields = zip(_fields_of(q_norm), _fields_of(k_norm), strict=True)
        weights, epsilons, offsets, biases, centered = fields
        options = epsilons, offsets, centered, over_all_heads, pairs, half_tables, dtype
        ys = _NORMALIZED_ROTARY(_NormalizedInputs(q_and_k, weights, biases, cos, sin, *options))
    return tuple(ys[:count])
