"""Tells by an expression's values whether a fused block computes it, however it is spelled."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from octavo._layers.fused import ACTIVATIONS
from octavo.nn._fusion.expressions import Expression, is_close, unobserved

Match = TypeVar("Match")


def _once(find: Callable[[Expression], Match]) -> Callable[[Expression], Match]:
    @functools.wraps(find)
    def cached(expression: Expression) -> Match:
        if find not in expression.matches:
            with unobserved():
                expression.matches[find] = find(expression)
        match: Match = expression.matches[find]
        return match

    return cached


class Gate(NamedTuple):
    """activation(gate) * up, or without `up` in the form "plain"."""

    activation: str
    form: str
    leaves: tuple[Expression, ...]
    """The gate and up, or the one that holds both or is plain."""


@_once
def gate(expression: Expression) -> Gate | None:
    leaves = expression.leaves
    if len(leaves) > 2 or any(leaf.is_given for leaf in leaves) or expression.depth == 0:
        return None
    first = leaves[0].probe
    forms: list[Any]
    if len(leaves) == 2:
        forms = [("gated", pair, pair[0].probe, pair[1].probe) for pair in (leaves, leaves[::-1])]
    elif first.shape[-1] == 2 * expression.probe.shape[-1]:
        front, back = first.chunk(2, -1)
        forms = [("gate_up", leaves, front, back), ("up_gate", leaves, back, front)]
    else:
        forms = [("plain", leaves, first, torch.ones_like(first))]
    for (form, order, gated, up), (name, function) in itertools.product(forms, ACTIVATIONS.items()):
        if gated.shape == up.shape and is_close(
            expression.probe, function(gated) * up, (gated * up).abs()
        ):
            return Gate(name, form, order)
    return None


class Sum(NamedTuple):
    """residual + multiplier * branch."""

    residual: Expression
    branch: Expression
    multiplier: float


@_once
def sums(expression: Expression) -> tuple[Sum, ...]:
    """Without a multiplier, either of two deferred leaves may be the branch."""
    if len(expression.leaves) != 2 or expression.probe.is_complex():
        return ()
    found = []
    for residual, branch in itertools.permutations(expression.leaves):
        x, y = residual.probe, branch.probe
        if branch.is_given or not x.shape == y.shape == expression.probe.shape:
            continue
        multiplier = ((expression.probe - x) / y)[0].median().float().item()
        if is_close(expression.probe, x + multiplier * y, x.abs() + (multiplier * y).abs()):
            found.append(Sum(residual, branch, multiplier))
    return tuple(found)


class Rotation(NamedTuple):
    source: Expression
    tables: tuple[Expression, ...]
    """Cosines and sines, or one complex table."""
    size: int
    """How many of a head's features turn."""
    pairs: bool
    half_tables: bool


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, size: int, pairs: bool, half_tables: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the size of its terms."""
    if half_tables:
        cos, sin = (
            table.repeat_interleave(2, -1) if pairs else torch.cat([table, table], -1)
            for table in (cos, sin)
        )
    turning, passing = x[..., :size], x[..., size:]
    axis = -1 if pairs else -2
    first, second = turning.unflatten(-1, (-1, 2) if pairs else (2, -1)).unbind(axis)
    terms = turning * cos, torch.stack([-second, first], axis).flatten(-2) * sin
    return (
        torch.cat([terms[0] + terms[1], passing], -1),
        torch.cat([terms[0].abs() + terms[1].abs(), passing.abs()], -1),
    )


@_once
def rotation(expression: Expression) -> Rotation | None:
    """Of [batch, tokens, heads, head size], with the middle two in either order."""
    tables = tuple(leaf for leaf in expression.leaves if leaf.is_given)
    if expression.rank != 3 or len(expression.leaves) != len(tables) + 1:
        return None
    orders: list[Any]
    if len(tables) == 1 and tables[0].dtype.is_complex:
        orders = [(tables, tables[0].probe.real, tables[0].probe.imag)]
    elif len(tables) == 2 and not any(table.dtype.is_complex for table in tables):
        orders = [(pair, pair[0].probe, pair[1].probe) for pair in (tables, tables[::-1])]
    else:
        return None
    sources = (view for view in expression.views if view.trailing == expression.trailing)
    both = (False, True)
    for source, (order, cos, sin), pairs, half in itertools.product(sources, orders, both, both):
        size = cos.shape[-1] * (2 if half else 1)
        fits = source.probe.ndim == cos.ndim == 4 and cos.shape == sin.shape and size % 2 == 0
        if not fits or size > source.probe.shape[-1]:
            continue
        if is_close(expression.probe, *_rotated(source.probe, cos, sin, size, pairs, half)):
            return Rotation(source, order, size, pairs, half)
    return None
