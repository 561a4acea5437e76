"""Recorded arithmetic, with its value on a small probe in float64.

An expression acts on each token, or each head of a token, by itself. So its *leading* axes can be
swapped for short ones, and one evaluation tells what it computes at any count of tokens.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._bridge import torch_internals

#: The leading axes of probes. They differ, so that an operation that mixes them shows.
LEADING = (2, 3, 4)
# Formulas write their constants with seven digits or more. GELU's two forms differ by 1e-4.
_TOLERANCE = 1e-6
_MAX_DEPTH = 24
_MAX_CACHED = 4096
# Wide enough for an offset or a cap that only large values would meet.
_MAX_PROBE_EXPONENT = 20


class Expression:
    """Interned, so equal ones are the same object, and each is matched once."""

    __slots__ = ("depth", "dtype", "is_given", "leaves", "matches", "probe", "rank", "views")

    def __init__(self, probe: Tensor, dtype: torch.dtype, rank: int) -> None:
        self.probe, self.dtype = probe, dtype
        #: How many of its axes lead.
        self.rank = rank
        self.depth = 0
        self.leaves: tuple[Expression, ...] = (self,)
        #: The expressions within it, itself included, that only select from a deferred leaf.
        self.views: tuple[Expression, ...] = (self,)
        #: Whether it is a leaf that was an ordinary tensor.
        self.is_given = False
        self.matches: dict[object, Any] = {}

    @property
    def trailing(self) -> torch.Size:
        return self.probe.shape[self.rank :]


_INTERNED: dict[object, Any] = {}


def interned(key: object, make: Callable[[], Any]) -> Any:
    try:
        return _INTERNED[key]
    except KeyError:
        if len(_INTERNED) >= _MAX_CACHED:
            _INTERNED.clear()
        with unobserved():
            found = _INTERNED[key] = make()
        return found


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Probes run only at a first call, so no mode may count them, and no graph may hold them."""
    with torch_internals.without_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def random_probe(shape: Sequence[int], seed: int, is_complex: bool = False) -> Tensor:
    """The first matrix has ordinary values, and the second values of any size."""
    generator = torch.Generator().manual_seed(seed)
    dtype = torch.complex128 if is_complex else torch.float64
    probe = 2 * torch.randn(tuple(shape), generator=generator, dtype=dtype, device="cpu")
    exponents = torch.rand(probe[1].shape, generator=generator, dtype=torch.float64, device="cpu")
    probe[1] *= 2 ** (_MAX_PROBE_EXPONENT * (2 * exponents - 1))
    return probe


def is_close(found: Tensor, wanted: Tensor, size: Tensor) -> bool:
    """`size` is that of the terms, which may cancel."""
    if found.shape != wanted.shape or found.is_complex():
        return False
    return bool(((found - wanted).abs() <= _TOLERANCE * (wanted.abs() + size)).all())


def leaf(
    serial: int, rank: int, trailing: Sequence[int], dtype: torch.dtype, is_given: bool
) -> Expression:
    """`serial` tells the leaves of one scope's call apart, and repeats from layer to layer."""

    def make() -> Expression:
        probe = random_probe((*LEADING[:rank], *trailing), serial, dtype.is_complex)
        expression = Expression(probe, dtype, rank)
        if is_given:
            expression.is_given, expression.views = True, ()
        return expression

    expression: Expression = interned((serial, rank, trailing, dtype, is_given), make)
    return expression


def substituted(argument: Any, kind: type, value_of: Callable[[Any], Any]) -> Any:
    """Arguments with `value_of` applied to each instance of `kind`, also in lists and tuples."""
    if isinstance(argument, kind):
        return value_of(argument)
    if type(argument) in (list, tuple):
        return type(argument)([substituted(each, kind, value_of) for each in argument])
    return argument


def derived(
    operands: Sequence[Expression], probe: Tensor, dtype: torch.dtype, is_view: bool
) -> Expression | None:
    """The result of an operation on `operands`, unless that has touched their leading axes."""
    rank = operands[0].rank
    depth = 1 + max(each.depth for each in operands)
    if probe.shape[:rank] != LEADING[:rank] or probe.ndim == rank or depth > _MAX_DEPTH:
        return None
    result = Expression(probe, dtype, rank)
    result.depth = depth
    result.leaves = tuple(dict.fromkeys(leaf for each in operands for leaf in each.leaves))
    views = dict.fromkeys(view for each in operands for view in each.views)
    result.views = (*views, result) if is_view and operands[0] in views else tuple(views)
    return result
