"""A layer is converted by changing its class, which keeps all else that it holds or is held by."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import parametrize

from octavo import nn
from octavo._layers.linear import linear
from octavo._models.convert import dispatched
from octavo._models.transformers_internals import has_gate_method
from octavo.nn import _plain_experts
from octavo.nn._fusion.scope import fused_linear

_OWN_CLASSES: dict[type, type] = {
    torch.nn.Linear: nn.Linear,
    _plain_experts.GroupedLinear: nn.GroupedLinear,
    _plain_experts.GatedExperts: nn.GatedExperts,
}
ORIGINALS: dict[type, type] = {fp8: plain for plain, fp8 in _OWN_CLASSES.items()}
SELF_FUSING = (nn.GatedMLP, nn.SparseMLP)
FUSED_LOSS = "_octavo_fused_loss"
"""On a head while it is to fuse with its loss: the fewest rows of a call that does."""


class _Conv1D(torch.nn.Module):
    """The FP8 side of transformers' Conv1D, whose weight is [in_features, out_features]."""

    weight: torch.Tensor
    bias: torch.Tensor
    recipe: str

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight, bias = self.weight.t(), self.bias
        y = fused_linear(self, x, weight, bias, self.recipe)
        return linear(x, weight, bias, recipe=self.recipe) if y is None else y

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.nx}, recipe={self.recipe!r})"


class _Experts(torch.nn.Module):
    """The FP8 side of transformers' experts. Their config is shared, so it is left as it is."""

    recipe: str

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
        adapters: Any = (),
    ) -> torch.Tensor:
        return dispatched.forward(
            self, hidden_states, top_k_index, top_k_weights, self.recipe, adapters
        )

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"recipe={self.recipe!r}")))


def plain_base(module: torch.nn.Module) -> Any:
    """The kind of linear layer that `module` is, if any: torch's Linear or transformers' Conv1D."""
    # A model that holds a Conv1D has imported it already.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return next((b for b in (torch.nn.Linear, conv1d) if b and isinstance(module, b)), None)


def is_fp8(module: torch.nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.GroupedLinear | nn.GatedExperts | _Conv1D | _Experts)


def features(layer: Any) -> tuple[int, int]:
    """The widths of a layer's input and output. A sharded weight's shape wouldn't tell them."""
    if isinstance(layer, torch.nn.Linear):
        return layer.in_features, layer.out_features
    return layer.nx, layer.nf


def _new_module(class_for: Callable[[type], type], original: type) -> object:
    return object.__new__(class_for(original))


def derive(
    original: type,
    bases: tuple[type, ...],
    class_for: Callable[[type], type],
    members: dict[str, object],
) -> Any:
    """A class to stand in for `original`, under its name. `class_for(original)` finds it again."""

    def reduce(module: Any, _protocol: int) -> tuple[object, ...]:
        # Pickle can't find a class that is made at run time by its name.
        return _new_module, (class_for, original), module.__getstate__()

    derived = type(original)(original.__name__, bases, {"__reduce_ex__": reduce, **members})
    ORIGINALS[derived] = original
    return derived


def _fp8_bases(original: type) -> tuple[type, ...]:
    for plain, fp8 in _OWN_CLASSES.items():
        if issubclass(original, plain):
            return original, fp8
    if not has_gate_method(original):
        return _Conv1D, original
    dispatched.prepare()
    return _Experts, original


@functools.cache
def _fp8_class(original: type) -> type:
    if original in _OWN_CLASSES:
        return _OWN_CLASSES[original]
    fp8: type = derive(original, _fp8_bases(original), _fp8_class, {})
    return fp8


def is_fsdp_class(kind: type) -> bool:
    """Whether it is the one that `fully_shard` has put on top of a module's own."""
    # A model that holds such a module has imported it already.
    mixin = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    return kind.__bases__[0] is mixin and len(kind.__bases__) == 2


def _classes_on_top(module: torch.nn.Module) -> list[type]:
    """Parametrizing and `fully_shard` each put a class on top, and count on its staying there."""
    kinds: list[type] = []
    kind: type = type(module)
    is_parametrized = parametrize.is_parametrized(module)
    while is_fsdp_class(kind) or is_parametrized:
        is_parametrized = is_parametrized and is_fsdp_class(kind)
        kinds.append(kind)
        kind = kind.__bases__[-1]
    return kinds


def own_class(module: torch.nn.Module) -> Any:
    on_top = _classes_on_top(module)
    return on_top[-1].__bases__[-1] if on_top else type(module)


def original_class(module: torch.nn.Module) -> Any:
    own = own_class(module)
    return ORIGINALS.get(own, own)


def original_forward(module: torch.nn.Module) -> Any:
    """None for a module of TorchScript, whose class has none."""
    return None if isinstance(module, torch.jit.ScriptModule) else original_class(module).forward


def child_named(parent: torch.nn.Module, name: str) -> Any:
    """None if it has none. In a module of TorchScript, the table of children has no `get`."""
    return parent._modules[name] if name in parent._modules else None  # noqa: SIM401


def _rebased(kind: type, base: type) -> type:
    members = dict(vars(kind))
    # Each new subclass of a decoder layer gets this wrapper around the forward that it inherits.
    home = getattr(members.get("forward"), "__globals__", {}).get("__name__")
    if home == "transformers.modeling_layers":
        del members["forward"]
    return type(kind.__name__, (*kind.__bases__[:-1], base), members)


# Sharded modules that had one class go on sharing it, and with it their compiled code.
_rebased_once = functools.cache(_rebased)


def change_class(module: torch.nn.Module, change: Callable[[type], type]) -> None:
    set_class(module, change(own_class(module)))


def set_class(module: torch.nn.Module, changed: type) -> None:
    if changed is own_class(module):
        return
    for kind in reversed(_classes_on_top(module)):
        changed = (_rebased_once if is_fsdp_class(kind) else _rebased)(kind, changed)
    module.__class__ = changed


def unfuse_head(layer: torch.nn.Module) -> None:
    # A class that others have put on top since has to stay. Without the attribute, the forward
    # beneath it is the original one.
    if vars(layer).pop(FUSED_LOSS, None) is not None:
        change_class(layer, lambda kind: ORIGINALS.get(kind, kind))


def make_fp8(layer: Any, recipe: str) -> None:
    unfuse_head(layer)
    if not is_fp8(layer):
        change_class(layer, _fp8_class)
    layer.recipe = recipe


def can_make_plain(layer: torch.nn.Module) -> bool:
    return own_class(layer) in ORIGINALS and "forward" not in vars(layer)


def make_plain(layer: torch.nn.Module) -> None:
    change_class(layer, ORIGINALS.__getitem__)
    del layer.recipe
    vars(layer).pop(dispatched.UNFUSED, None)
