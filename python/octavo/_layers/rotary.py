"""The norms of attention's q and k with their rotary embedding, in one pass each way."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._bridge import host
from octavo._bridge.block import Block
from octavo._bridge.checks import FLOAT_DTYPES, check_dtype, check_tensor
from octavo._bridge.fields import Flat
from octavo._bridge.replay import CoreCall
from octavo._layers.fused.operands import NO_NORM, Norm

_OPERATION = "rotate_heads"


class _Outputs(NamedTuple):
    ys: tuple[Tensor, Tensor | None]


class _Inputs(NamedTuple):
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
    head_size: int | None
    heads_first: bool


def _options(given: _Inputs) -> Any:
    tables = None if given.cos is None else (given.cos, given.sin, given.pairs, given.half_tables)
    return tables, given.over_all_heads, given.head_size or 0, given.heads_first


def _norm(given: _Inputs, i: int) -> Any:
    if (epsilon := given.epsilons[i]) is None:
        return None
    weight, bias = given.norm_weights[i], given.biases[i]
    return weight, bias, epsilon, given.weight_offsets[i], given.centered[i]


def _empty_result(given: _Inputs, x: Tensor) -> Tensor:
    shape: Sequence[int] = x.shape
    if x.ndim == 3 and given.head_size:
        shape = *shape[:2], shape[2] // given.head_size, given.head_size
    if not given.heads_first or len(shape) != 4:
        return x.new_empty(size=shape, dtype=given.dtype)
    batch, tokens, heads, size = shape
    strides = tokens * heads * size, size, heads * size, 1
    return x.new_empty_strided((batch, heads, tokens, size), strides, dtype=given.dtype)


class _Rotary(Block[_Inputs, _Outputs]):
    inputs, outputs, results = _Inputs, _Outputs, ("ys",)
    reads: ClassVar = dict.fromkeys(
        ("xs", "norm_weights", "biases"), ("xs", "norm_weights", "biases", "cos", "sin")
    )

    def kept(self, read: set[str], given: set[str]) -> set[str]:
        """Without a norm the map is linear, so its backward pass needs only the tables."""
        return read if "epsilons" in given else read - {"xs"}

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

    def allocate(self, given: _Inputs, sizes: None) -> _Outputs:
        q, k = given.xs
        return _Outputs((_empty_result(given, q), None if k is None else _empty_result(given, k)))

    def forward(self, given: _Inputs, sizes: None, out: _Outputs) -> CoreCall:
        tensors: Any = tuple(
            (x, _norm(given, i), out.ys[i]) for i, x in enumerate(given.xs) if x is not None
        )
        return partial(_core.rotary_forward, host, tensors, _options(given))

    def backward(
        self, given: _Inputs, sizes: None, out: _Outputs, incoming: Flat, gradients: _Inputs
    ) -> CoreCall:
        xs, weights, biases = gradients.xs, gradients.norm_weights, gradients.biases
        tensors = tuple(
            (given.xs[i], _norm(given, i), gradient, xs[i], weights[i], biases[i])
            for i, gradient in enumerate(incoming)
            if gradient is not None
        )
        return partial(_core.rotary_backward, host, tensors, _options(given))


_ROTARY = _Rotary("rotary", _OPERATION)


def can_rotate(head_size: int, rotary_size: int, heads: int, over_all_heads: bool) -> bool:
    """Whether `rotate_heads` takes such heads, which it does alike in halves and in pairs.

    `heads` is the larger number, of q's and k's.
    """
    return _core.can_rotate(head_size, rotary_size, heads, over_all_heads)


def rotate_heads(
    xs: Sequence[Tensor],
    cos: Tensor | None,
    sin: Tensor | None,
    *,
    norms: Sequence[Norm | None] = (None, None),
    over_all_heads: bool = False,
    pairs: bool = False,
    half_tables: bool = False,
    dtype: torch.dtype | None = None,
    head_size: int | None = None,
    heads_first: bool = False,
) -> tuple[Tensor, ...]:
    """Normalizes and rotates q and k in float32. The results are contiguous, and rounded once.

    Args:
        xs: one or two tensors of [batch, tokens, heads, head size], with any strides.
        cos: [batch or 1, tokens, R], or None for no rotation. Features from R on pass through.
        sin: like `cos`.
        norms: one for each of `xs`, or None. A weight or a bias is [head size], or
            [heads, head size] or as many in a vector.
        over_all_heads: whether a norm spans all heads of a token, and not each by itself.
        pairs: whether features 2i and 2i + 1 are partners, and not i and i + R / 2.
        half_tables: whether the tables have R / 2 entries, one for both partners.
        dtype: of the results; by default that of each of `xs`.
        head_size: lets a tensor be [batch, tokens, heads * head size].
        heads_first: whether the results come transposed, as [batch, heads, tokens, head size].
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
    k_norm = norms[1] if count == 2 else None
    fields: Any = zip(norms[0] or NO_NORM, k_norm or NO_NORM)  # noqa: B905 - a keyword is slow
    weights, epsilons, offsets, biases, centered = fields
    options = epsilons, offsets, centered, over_all_heads, pairs, half_tables, dtype
    ys = _ROTARY(_Inputs(q_and_k, weights, biases, cos, sin, *options, head_size, heads_first))
    return tuple(ys[:count])
