"""Reads peft's LoRA layers, so that a block can run the adapter beside its weight.

Spelled out, an adapter is a second reader of its layer's input, and that would undo every fusion.
Programs add adapters at any time, so the class's `forward` is wrapped once a scope finds it loaded.
"""

import functools
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from octavo._bridge import torch_internals
from octavo._bridge.checks import FLOAT_DTYPES, PLAIN_TYPES
from octavo._layers import fused
from octavo.nn import _fusion_guards as guards

_HOME = "peft.tuners.lora"
# Both are filled by `intercept`: the class with its wrapper, and the forward inside that if it is a
# known one.
_WRAPPED: list[tuple[type, Callable[..., Any]]] = []
_KNOWN_FORWARDS: list[Callable[..., Any]] = []


def loaded_class() -> Any:
    """peft's LoRA layer, or None if the program hasn't imported it."""
    return getattr(sys.modules.get(_HOME), "Linear", None)


def _has_known_forward(kind: Any) -> bool:
    """Another library may have patched it first, and early releases don't list their variants."""
    is_own = getattr(kind.forward, "__globals__", None) is vars(sys.modules[kind.__module__])
    return is_own and hasattr(kind, "resolve_lora_variant")


@torch_internals.run_while_tracing
def intercept(fused_call: Callable[[Any, Any], Tensor | None]) -> None:
    """`fused_call` takes a LoRA layer and its input, and gives the output or else None."""
    if _WRAPPED or (kind := loaded_class()) is None:
        return
    plain = kind.forward
    if _has_known_forward(kind):
        _KNOWN_FORWARDS.append(plain)

    @functools.wraps(plain)
    def forward(self: Any, x: Any, *arguments: Any, **options: Any) -> Any:
        y = None if arguments or options else fused_call(self, x)
        return plain(self, x, *arguments, **options) if y is None else y

    kind.forward = forward
    _WRAPPED.append((kind, forward))


def is_lora(layer: torch.nn.Module) -> bool:
    return any(isinstance(layer, kind) and type(layer).forward is own for kind, own in _WRAPPED)


def active_names(layer: Any) -> list[str]:
    """Without any, peft only calls the base layer."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer._modules["lora_A"]]


def _parts(layer: Any, name: str) -> tuple[Any, Any, Any, Any]:
    """`Module.__getattr__` takes several times as long as these lookups."""
    children = layer._modules
    first, second = children["lora_A"]._modules[name], children["lora_B"]._modules[name]
    return children["base_layer"], first, second, children["lora_dropout"]._modules[name]


def _is_plain_factor(factor: Any) -> bool:
    if type(factor) is not torch.nn.Linear or factor._parameters.get("bias") is not None:
        return False
    weight: Any = factor._parameters.get("weight")
    return type(weight) in PLAIN_TYPES and weight.dtype in FLOAT_DTYPES


def obstacle(layer: Any, names: list[str], watched: Collection[Any]) -> str | None:
    """Why the active adapters, of which there are some, run beside the block."""
    if not _KNOWN_FORWARDS:
        return "peft's LoRA layer is patched, or from an early release"
    if len(names) > 1:
        return "several adapters are active"
    if names[0] in layer.lora_variant:
        return "its adapter is a variant of LoRA, such as DoRA"
    base, first, second, dropout = parts = _parts(layer, names[0])
    if watched and any(part in watched for part in (layer, *parts)):
        return "its adapter has a hook or a patched forward"
    if not guards.can_skip(base):
        return "its adapter isn't on a plain linear layer in FP8"
    if not (_is_plain_factor(first) and _is_plain_factor(second)):
        return "its adapter has a bias, or factors that aren't plain linear layers"
    if isinstance(layer.scaling[names[0]], Tensor):
        return "its adapter's scale is a tensor"
    is_dropout = type(dropout) is torch.nn.Dropout and dropout.p < 1 and not dropout.inplace
    if not (is_dropout or type(dropout) is torch.nn.Identity):
        return "its adapter has an unknown dropout"
    if not fused.can_fuse_adapter(base.in_features):
        return "its adapter reads a width that 8 doesn't divide"
    return None


def adapted_parameters(layer: Any, watched: Collection[Any] = ()) -> tuple[Any, ...] | None:
    """The base layer, its adapted weight, its bias and its recipe. None if no block takes it."""
    names = active_names(layer)
    if not names or obstacle(layer, names, watched) is not None:
        return None
    base, first, second, dropout = _parts(layer, names[0])
    if (parameters := guards.parameters_of((base,))) is None:
        return None
    (weight,), (bias,), recipe = parameters
    factors = first._parameters["weight"], second._parameters["weight"]
    probability = dropout.p if type(dropout) is torch.nn.Dropout and dropout.training else 0.0
    seed = fused.draw_seed(factors[0].device) if probability > 0 else None
    adapted = fused.Adapted(weight, *factors, layer.scaling[names[0]], probability, seed)
    return base, adapted, bias, recipe
