"""Whether a fusion may do a module's work in its place, without anyone being able to tell.

These run at every call, since hooks and adapters come and go, and `torch.compile` traces them.
"""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from octavo._bridge import torch_internals
from octavo._bridge.checks import PLAIN_TYPES, is_foreign
from octavo._layers.fused import Adapted
from octavo._layers.weight import FrozenWeight

KNOWN_FORWARDS: dict[type, object] = {}
"""The forward of each class of FP8 linear layer. A subclass is not known."""


def is_watched(module: torch.nn.Module) -> bool:
    """Whether more than its class's forward runs at a call, which might swap its parameters."""
    hooks = torch_internals.hooks_of(module)
    return "forward" in module.__dict__ or any(not _only_records_output(hook) for hook in hooks)


def _only_records_output(hook: object) -> bool:
    """Once it is asked for hidden states or attentions, transformers leaves such hooks for good."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def _watched_parts(module: torch.nn.Module) -> list[torch.nn.Module]:
    found: list[torch.nn.Module] = []
    for child in torch_internals.children_of(module):
        if child is not None:
            found += [*child.modules()] if is_watched(child) else _watched_parts(child)
    return found


# The parts are held weakly too, since their hooks may refer to the scope.
_WATCHED_GOING_FORWARD: WeakKeyDictionary[torch.nn.Module, WeakSet[Any]] = WeakKeyDictionary()


def watched_parts(scope: torch.nn.Module) -> list[torch.nn.Module]:
    """With all that they hold. As in `runs_fused`, a recomputation gets the first call's too."""
    if torch.compiler.is_compiling():
        return _watched_parts(scope)
    found = _watched_parts(scope) if torch_internals.may_have_hooked_parts(scope) else []
    if not (found or _WATCHED_GOING_FORWARD):
        return found
    if torch_internals.is_in_backward():
        return [*found, *_WATCHED_GOING_FORWARD.get(scope, ())]
    if torch.is_grad_enabled():
        _WATCHED_GOING_FORWARD.pop(scope, None)
        _WATCHED_GOING_FORWARD.update({scope: WeakSet(found)} if found else {})
    return found


def can_skip(layer: torch.nn.Module) -> bool:
    """Whether a call of `layer` is its known forward and nothing else."""
    kind = type(layer)
    is_known = kind in KNOWN_FORWARDS and kind.forward is KNOWN_FORWARDS[kind]
    return is_known and "forward" not in layer.__dict__ and not torch_internals.hooks_of(layer)


def is_frozen(layer: torch.nn.Module) -> bool:
    return hasattr(type(layer), "_scale_names")


Parameters = tuple[list[Any], list[Tensor | None], str]


def input_rule(weight: object, bias: Tensor | None) -> object:
    """Layers share a cast of their input only if this is the same. None if no block takes them."""
    if bias is not None and type(bias) not in PLAIN_TYPES:
        return None
    if type(weight) in PLAIN_TYPES:
        return "float"
    if type(weight) is Adapted:
        return input_rule(weight.weight, None)
    if isinstance(weight, FrozenWeight):
        # A static scale belongs to one layer's cast of its input.
        is_taken = weight.input_scale is None and not is_foreign(type(weight.codes))
        return ("frozen", weight.amax_limit) if is_taken else None
    return "float" if isinstance(weight, Tensor) and not is_foreign(type(weight)) else None


def parameters_of(layers: Sequence[Any]) -> Parameters | None:
    """The weights, biases and one recipe of FP8 layers that can all be skipped. Otherwise None."""
    if not all(map(can_skip, layers)):
        return None
    weights = [layer._weight() if is_frozen(layer) else layer.weight for layer in layers]
    biases = [layer.bias for layer in layers]
    kinds = [
        (weight.recipe if is_frozen(layer) else layer.recipe, input_rule(weight, bias))
        for layer, weight, bias in zip(layers, weights, biases, strict=True)
    ]
    recipe, rule = kinds[0]
    return (weights, biases, recipe) if rule and all(each == kinds[0] for each in kinds) else None


_RAN_UNFUSED: WeakSet[torch.nn.Module] = WeakSet()


def runs_fused(module: torch.nn.Module, is_possible: bool) -> bool:
    """Whether this call of `module` is fused.

    A gradient checkpoint calls it again in the backward pass, and must save the same tensors then,
    even if the hook that kept the first call from fusing is gone.
    """
    if torch.compiler.is_compiling() or (is_possible and not _RAN_UNFUSED):
        return is_possible
    if torch_internals.is_in_backward():
        return is_possible and module not in _RAN_UNFUSED
    if torch.is_grad_enabled():
        (_RAN_UNFUSED.discard if is_possible else _RAN_UNFUSED.add)(module)
    return is_possible


def record(module: torch.nn.Module, name: str, value: Tensor) -> None:
    """Sets an attribute that tells of a call. Exporting and recomputing don't count as calls."""
    if torch.compiler.is_dynamo_compiling():
        # Inside a checkpoint, Dynamo refuses any side effect that it isn't told is harmless.
        torch_internals.with_side_effects(lambda: setattr(module, name, value))
    elif not torch.compiler.is_compiling() and not torch_internals.is_in_backward():
        setattr(module, name, value)
