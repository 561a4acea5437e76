"""What a scope, a norm and an FP8 layer do when they are called."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._bridge.checks import PLAIN_TYPES, is_foreign
from octavo._layers.weight import FrozenWeight, Weight
from octavo.nn import _fusion_guards as guards
from octavo.nn._fusion import compiled, norms, tape
from octavo.nn._fusion.deferred import force

Forward = Callable[..., Any]


def run_scope(
    forward: Forward,
    scope: torch.nn.Module,
    groups: Sequence[Sequence[str]],
    arguments: Any,
    options: Any,
) -> Any:
    """`groups` name children that are expected to read one input, which a compiler must know."""
    if torch.compiler.is_compiling():
        if compiled.current() is None and guards.watched_parts(scope):
            return forward(scope, *arguments, **options)
        return compiled.run(forward, scope, groups, arguments, options)
    outer = tape.current()
    if outer is not None and scope not in outer.watched and outer.is_current_regime():
        return forward(scope, *arguments, **options)
    x = next((each for each in (*arguments, *options.values()) if isinstance(each, Tensor)), None)
    if x is None or x.is_nested or not tape.Tape.is_available():
        return forward(scope, *arguments, **options)
    recorder = tape.Tape(scope, x.device, guards.watched_parts(scope))
    return recorder.run(forward, scope, *arguments, **options)


def is_recorded(module: torch.nn.Module) -> bool:
    """Whether a scope sees the layers that `module` calls."""
    if torch.compiler.is_compiling():
        return False
    recorder = tape.current()
    return recorder is not None and module not in recorder.watched and recorder.is_current_regime()


def run_norm(
    forward: Forward, module: torch.nn.Module, description: tuple[Any, ...], x: Any
) -> Any:
    if torch.compiler.is_compiling():
        return compiled.norm(forward, module, description, x)
    recorder = tape.current()
    if recorder is not None and module not in recorder.watched:
        y = recorder.normalize(x, norms.ModuleCall(module, forward))
        if y is not None:
            return y
    force(x)
    return forward(module, x)


def _can_fuse(weight: Weight, bias: Tensor | None) -> bool:
    if bias is not None and type(bias) not in PLAIN_TYPES:
        return False
    if type(weight) in PLAIN_TYPES:
        return True
    if isinstance(weight, FrozenWeight):
        # A static scale belongs to one layer's cast of its input.
        return weight.input_scale is None and not is_foreign(type(weight.codes))
    return isinstance(weight, Tensor) and not is_foreign(type(weight))


def fused_linear(
    layer: torch.nn.Module, x: Any, weight: Weight, bias: Tensor | None, recipe: str
) -> Tensor | None:
    """An FP8 layer's output, if it is called in a scope that can take it."""
    if torch.compiler.is_compiling():
        notes = compiled.current()
        return (
            notes.linear(layer, x, weight, bias, recipe)
            if notes is not None and _can_fuse(weight, bias)
            else None
        )
    recorder = tape.current()
    if recorder is None:
        return None
    if layer not in recorder.watched and _can_fuse(weight, bias):
        y = recorder.linear(layer, x, weight, bias, recipe, compiled.input_rule(weight))
        if y is not None:
            return y
    force(x)
    return None
