"""Finds the groups of layers that can run as one operation, and fuses them by changing classes."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from octavo import _fused, nn
from octavo._bypass import KNOWN_FORWARDS, has_known_forward, is_unmodified
from octavo._convert import classes, families, forwards
from octavo._convert.forwards import FUSED

_FORWARDS: dict[str, forwards.Forward] = {
    families.LAYER: forwards.decoder_layer,
    families.ATTENTION: forwards.attention,
    families.MLP: forwards.mlp,
}


class Group(NamedTuple):
    """An attention's q, k and v, or an MLP's gate, up and down."""

    part: str
    owner: torch.nn.Module
    layers: list[torch.nn.Module]
    decoder_layer: torch.nn.Module | None
    """The parent, if it can hand over the norm before the group."""


@functools.cache
def _fused_class(original: Any) -> Any:
    # This may be a process that only unpickles the module.
    families.recognize()
    if original not in families.PARTS:
        return original
    fused_forward = _FORWARDS[families.PARTS[original]]

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        fuses = getattr(self, FUSED, False) and has_known_forward(original)
        return fused_forward(original.forward, fuses, self, *args, **kwargs)

    fused = classes.derive(original, (original,), _fused_class, {"forward": forward, FUSED: False})
    KNOWN_FORWARDS[fused] = fused.forward
    return fused


def _original(kind: type) -> type:
    return classes.ORIGINALS.get(kind, kind)


def _part(module: torch.nn.Module) -> str | None:
    """Which part of a family `module` is, if it still computes what that family's does."""
    own = classes.own_class(module)
    kind = _original(own)
    is_known = has_known_forward(own) and has_known_forward(kind) and "forward" not in vars(module)
    return families.PARTS.get(kind) if is_known else None


def _has_known_activation(mlp: Any) -> bool:
    return type(mlp.act_fn) in families.ACTIVATIONS and is_unmodified(mlp.act_fn)


def _can_hand_over(norm: Any) -> bool:
    if type(norm) not in families.NORMS or not is_unmodified(norm):
        return False
    # The input is not known yet. It will have the weight's width, and as a rule its dtype.
    like_weight = torch.empty(norm.weight.shape, dtype=norm.weight.dtype, device="meta")
    return _fused.can_fuse_norm(like_weight, like_weight)


def _suits_kernels(part: str, layers: list[Any]) -> bool:
    if any(_original(type(each)) is not torch.nn.Linear for each in layers):
        return False
    return part != families.MLP or _fused.can_fuse_gate(layers[0].out_features)


def groups(model: torch.nn.Module) -> Iterator[Group]:
    """Hooks play no part in this: they come and go, and each call looks for them."""
    families.recognize()
    parents = {
        getattr(module, consumer): module
        for module in model.modules()
        if _part(module) == families.LAYER
        for norm, consumer in families.CONSUMERS.items()
        if _can_hand_over(getattr(module, norm))
    }
    for module in model.modules():
        if classes.own_class(module) is nn.GatedMLP:
            part, parent = families.MLP, None
        elif _part(module) == families.ATTENTION:
            part, parent = families.ATTENTION, parents.get(module)
        elif _part(module) == families.MLP and _has_known_activation(module):
            part, parent = families.MLP, parents.get(module)
        else:
            continue
        layers = forwards.projections(module, part)
        if _suits_kernels(part, layers):
            yield Group(part, module, layers, parent)


def fuse(group: Group) -> None:
    for module in (group.owner, group.decoder_layer):
        if module is not None and not isinstance(module, nn.GatedMLP):
            classes.change_class(module, lambda kind: _fused_class(_original(kind)))
            setattr(module, FUSED, True)


def unfuse(model: torch.nn.Module) -> None:
    for module in model.modules():
        # A class that was put on top since, by others than PyTorch, has to stay. Without the
        # attribute, the forward beneath it is the family's own.
        if vars(module).pop(FUSED, False):
            classes.change_class(module, _original)
