"""What a scope, a norm and an FP8 layer do when they are called."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo._bridge import torch_internals
from octavo._layers.fused import Adapted
from octavo._layers.weight import Weight
from octavo.nn import _fusion_guards as guards
from octavo.nn._fusion import compiled, lora, norms, steps, tape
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
    take_in_adapters()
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
    return tape.Tape(scope, x.device, guards.watched_parts(scope)).run(forward, arguments, options)


def take_in_adapters() -> None:
    lora.intercept(_fused_lora)


def is_recorded(module: torch.nn.Module) -> bool:
    """Whether a scope sees the layers that `module` calls."""
    if torch.compiler.is_compiling():
        return False
    current = tape.current()
    return current is not None and module not in current.watched and current.is_current_regime()


def run_unrecorded(layer: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
    """For a layer that joins no fusion, changes no tensor and calls no module.

    A scope would otherwise see each of its questions about a shape, which takes the host longer
    than the layer itself.
    """
    if torch.compiler.is_compiling() or tape.current() is None:
        return layer(*arguments, **options)
    for argument in arguments:
        force(argument)
    y: Tensor = torch_internals.call_past_innermost_mode(layer, arguments, options)
    return y


def run_norm(
    forward: Forward, module: torch.nn.Module, description: tuple[Any, ...], x: Any
) -> Any:
    if torch.compiler.is_compiling():
        return compiled.norm(forward, module, description, x)
    current = tape.current()
    if (
        current
        and module not in current.watched
        and (settings := norms.settings_key(module, forward))
    ):
        call = norms.ModuleCall(module, forward)
        parameters = (*torch_internals.own_parameters(module).values(),)
        y = current.recorder.apply(steps.normalization, call, x, settings, parameters)
        if y is not None:
            return y
    force(x)
    return forward(module, x)


def fused_linear(
    layer: torch.nn.Module, x: Any, weight: Weight | Adapted, bias: Tensor | None, recipe: str
) -> Tensor | None:
    """An FP8 layer's output, if it is called in a scope that can take it."""
    if torch.compiler.is_compiling():
        notes = compiled.current()
        rule = None if notes is None else guards.input_rule(weight, bias)
        return notes.linear(layer, x, weight, bias, recipe) if notes is not None and rule else None
    current = tape.current()
    if current is None:
        return None
    if layer not in current.watched and (rule := guards.input_rule(weight, bias)):
        y = current.recorder.apply(steps.linear, layer, x, (recipe, rule), (weight, bias))
        if y is not None:
            return y
    force(x)
    return None


def _fused_lora(layer: Any, x: Any) -> Tensor | None:
    """A LoRA layer's output, if it is called in a scope that can take it."""
    if torch.compiler.is_compiling():
        found = None if compiled.current() is None else lora.adapted_parameters(layer)
        return None if found is None else fused_linear(layer, x, *found[1:])
    if (current := tape.current()) is None:
        return None
    with torch_internals.without_function_modes():
        found = lora.adapted_parameters(layer, current.watched)
    return None if found is None else fused_linear(found[0], x, *found[1:])
