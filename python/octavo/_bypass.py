"""Whether a fusion may do a module's work in its place, without anyone being able to tell.

These run at every call, since hooks and adapters come and go, and `torch.compile` traces them.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.modules.module import _has_any_global_hook

from octavo._checks import is_foreign, is_wrapper

KNOWN_FORWARDS: dict[type, object] = {}
"""The forward of each class whose arithmetic Octavo knows. A subclass is not known."""


def has_known_forward(kind: Any) -> bool:
    return kind in KNOWN_FORWARDS and kind.forward is KNOWN_FORWARDS[kind]


def is_unmodified(module: torch.nn.Module) -> bool:
    return has_known_forward(type(module)) and "forward" not in module.__dict__


def _only_records_output(hook: object) -> bool:
    """Once it is asked for hidden states or attentions, transformers leaves such hooks for good."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _is_watched(module: torch.nn.Module) -> bool:
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_any_global_hook()
    )


def can_feed(module: torch.nn.Module) -> bool:
    """Whether only the known forward would see what `module` is called with."""
    if not is_unmodified(module) or _is_watched(module):
        return False
    hooks = module._forward_hooks
    return not hooks or all(_only_records_output(hook) for hook in hooks.values())


def can_skip(module: torch.nn.Module) -> bool:
    """Whether a call of `module` is its known forward and nothing else."""
    return is_unmodified(module) and not (module._forward_hooks or _is_watched(module))


Parameters = tuple[list[Any], list[Tensor | None], str]


def _frozen_parameters(layers: Sequence[Any]) -> Parameters | None:
    """Frozen layers can share the cast of an input unless it has a static scale."""
    if not all(hasattr(layer, "_weight") for layer in layers):
        return None
    weights = [layer._weight() for layer in layers]
    first = weights[0]
    for weight in weights:
        is_alike = weight.recipe == first.recipe and weight.amax_limit == first.amax_limit
        if not is_alike or weight.input_scale is not None or is_wrapper(type(weight.codes)):
            return None
    return weights, [layer.bias for layer in layers], first.recipe


def parameters_of(layers: Sequence[Any]) -> Parameters | None:
    """The weights, biases and one recipe of FP8 layers that can all be skipped. Otherwise None."""
    recipe = getattr(layers[0], "recipe", None)
    for layer in layers:
        if not can_skip(layer) or getattr(layer, "recipe", None) != recipe:
            return None
    if recipe is None:
        return _frozen_parameters(layers)
    weights = [layer.weight for layer in layers]
    if any(is_foreign(type(weight)) for weight in weights):
        return None
    return weights, [layer.bias for layer in layers], recipe


_RAN_APART: WeakSet[torch.nn.Module] = WeakSet()


def runs_fused(module: torch.nn.Module, is_possible: bool) -> bool:
    """Whether this call of `module` is fused.

    A gradient checkpoint calls it again in the backward pass, and must save the same tensors then,
    even if the hook that kept the first call from fusing is gone.
    """
    if torch.compiler.is_compiling() or (is_possible and not _RAN_APART):
        return is_possible
    if torch._C._current_graph_task_id() != -1:
        return is_possible and module not in _RAN_APART
    if torch.is_grad_enabled():
        (_RAN_APART.discard if is_possible else _RAN_APART.add)(module)
    return is_possible


def record(module: torch.nn.Module, name: str, value: Tensor) -> None:
    """Sets an attribute that tells of a call. Exporting and a checkpoint's second run are none."""
    if torch.compiler.is_dynamo_compiling():
        # Inside a checkpoint, Dynamo refuses any side effect that it isn't told is harmless.
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            lambda: setattr(module, name, value)
        )
    elif not torch.compiler.is_compiling() and torch._C._current_graph_task_id() == -1:
        setattr(module, name, value)


class Projected:
    """Stands in for the input of several FP8 layers, and holds the output of each already."""

    def __init__(
        self, shape: torch.Size, layers: Sequence[torch.nn.Module], outputs: Sequence[Tensor]
    ) -> None:
        self.shape = shape
        self._outputs = list(zip(layers, outputs, strict=True))

    def output_of(self, layer: torch.nn.Module) -> Tensor:
        return next(output for owner, output in self._outputs if owner is layer)
