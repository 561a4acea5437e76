"""Repeats a pass for other tensors of the same layouts, without the Python that worked it out.

That Python takes longer than the launches of a small layer, and its outcome is always the same:
some allocations, and one call of the core.
"""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

from torch import Tensor

from octavo._bridge.fields import Flat
from octavo._core import replay

CoreCall = partial[None]
LayerCall = Callable[[Flat], tuple[Flat, CoreCall]]
"""Takes tensors. Gives the outputs that it has allocated, and the call that fills them."""


class _TemporaryError(Exception):
    """The call takes a view or a copy, which a replay wouldn't make."""


def _pattern(argument: Any, places: dict[int, int]) -> Any:
    if type(argument) is tuple:
        return tuple(_pattern(each, places) for each in argument)
    if not isinstance(argument, Tensor):
        return argument
    if id(argument) not in places:
        raise _TemporaryError
    return [places[id(argument)]]


def _allocator(like: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    if like is None:
        return None
    if like.is_contiguous():
        return methodcaller("new_empty", size=tuple(like.shape), dtype=like.dtype)
    return methodcaller("new_empty_strided", like.shape, like.stride(), dtype=like.dtype)


def execute(prepare: LayerCall, tensors: Flat) -> Flat:
    out, call = prepare(tensors)
    call()
    return out


def record(prepare: LayerCall, tensors: Flat) -> tuple[Flat, Callable[[Flat], Flat]]:
    """Runs the pass. Gives its outputs, and a function for tensors of the same signature."""
    out, call = prepare(tensors)
    call()
    present = [(id(each), i) for i, each in enumerate(tensors + out) if each is not None]
    places = dict(present)
    try:
        # One tensor in two places would leave open which of them the call means.
        pattern = _pattern(call.args, places if len(places) == len(present) else {})
    except _TemporaryError:
        return out, partial(execute, prepare)
    allocators = tuple(map(_allocator, out))
    return out, partial(replay, call.func, pattern, allocators, present[0][1])
