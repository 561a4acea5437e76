"""Tells by its values whether a module or a function is an activation that the kernels have."""

import functools
import inspect
import types
from functools import partial
from typing import Any

import torch

from octavo._bridge import torch_internals
from octavo._layers.fused import ACTIVATIONS
from octavo.nn._fusion import expressions

_CONSTANTS = (bool, str, type(None), types.FunctionType, types.BuiltinFunctionType)


def _probe(function: Any) -> str | None:
    x = expressions.random_probe((2, 256), seed=0)
    try:
        y = function(x.clone())
    # Any module may come here, and fail in any way on an input that isn't meant for it.
    except Exception:
        return None
    known = ACTIVATIONS.items()
    return next((name for name, each in known if expressions.is_close(y, each(x), x.abs())), None)


@torch_internals.run_while_tracing
def _of_function(function: Any) -> Any:
    return expressions.interned(function, lambda: _probe(function))


@torch_internals.run_while_tracing
def _of_module(kind: Any, forward: Any, settings: tuple[Any, ...]) -> Any:
    """Takes only constants, so that Dynamo can call it."""

    def probe() -> str | None:
        twin = object.__new__(kind)
        torch.nn.Module.__init__(twin)
        for name, value, *keywords in settings:
            setattr(twin, name, partial(value, **dict(keywords)) if keywords else value)
        return _probe(partial(forward, twin))

    return expressions.interned((kind, forward, settings), probe)


@functools.cache
def _names_in(kind: type) -> tuple[str, ...]:
    bases = kind.__mro__[: kind.__mro__.index(torch.nn.Module)]
    members = (each for base in bases for name, each in vars(base).items() if name != "__init__")
    functions = filter(inspect.isfunction, map(inspect.unwrap, filter(callable, members)))
    return tuple(sorted({name for function in functions for name in function.__code__.co_names}))


@torch_internals.run_while_tracing
def _names_read(kind: type) -> Any:
    """Those that its methods use. Dynamo can't list a module's attributes."""
    return _names_in(kind)


def name_of(activation: Any) -> Any:
    """A key of `ACTIVATIONS`, or None."""
    if not isinstance(activation, torch.nn.Module):
        return _of_function(activation) if isinstance(activation, _CONSTANTS) else None
    settings: list[tuple[Any, ...]] = []
    for name in _names_read(type(activation)):
        if name not in activation.__dict__:
            continue
        value = getattr(activation, name)
        if isinstance(value, partial) and value.keywords and not value.args:
            settings.append((name, value.func, *value.keywords.items()))
        elif isinstance(value, _CONSTANTS):
            settings.append((name, value))
        else:
            return None
    return _of_module(type(activation), type(activation).forward, tuple(settings))
