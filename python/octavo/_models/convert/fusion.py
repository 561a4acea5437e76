"""Makes modules scopes and norms of `nn._fusion`, by changing their classes."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from octavo._models.convert import classes, structure
from octavo.nn._fusion import norms
from octavo.nn._fusion import scope as scopes
from octavo.nn._fusion.norm_inputs import COPIES_INPUTS
from octavo.nn._fusion_guards import is_frozen

FUSED = "_octavo_fused"
"""On a module while it is to fuse. It holds what a compiler can't find out at a call: for a scope
the names of its children, in groups that read one input, and for a norm its description."""


def _derive(original: Any, class_for: Any, forward: Any, has_groups: bool) -> type:
    def extra_repr(self: Any) -> str:
        groups = ", ".join(map(" + ".join, (has_groups and getattr(self, FUSED)) or ()))
        word = "" if getattr(self, FUSED) is None else f"fused: {groups}" if groups else "fused"
        return ", ".join(filter(None, (original.extra_repr(self), word)))

    members = {"forward": functools.wraps(original.forward)(forward), "extra_repr": extra_repr}
    derived: type = classes.derive(original, (original,), class_for, {**members, FUSED: None})
    return derived


@functools.cache
def _scope_class(original: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (groups := getattr(self, FUSED)) is None:
            return original.forward(self, *args, **kwargs)
        return scopes.run_scope(original.forward, self, groups, args, kwargs)

    return _derive(original, _scope_class, forward, has_groups=True)


@functools.cache
def _norm_class(original: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (description := getattr(self, FUSED)) is None or kwargs or len(args) != 1:
            return original.forward(self, *args, **kwargs)
        return scopes.run_norm(original.forward, self, description, args[0])

    return _derive(original, _norm_class, forward, has_groups=False)


def _mark(module: torch.nn.Module, class_for: Any, value: Any) -> None:
    if not hasattr(type(module), FUSED):
        try:
            classes.change_class(module, class_for)
        # Its `__init_subclass__` or its metaclass may refuse a subclass in any way.
        except Exception:
            return
    setattr(module, FUSED, tuple(value))


def runs_in_fp8(module: torch.nn.Module) -> bool:
    return classes.is_fp8(module) or is_frozen(module)


def _names(group: structure.Group) -> tuple[str, ...]:
    name_of = {layer: name for name, layer in structure.linear_children(group.owner).items()}
    return tuple(name_of[layer] for layer in group.readers)


def fuse(found: structure.Structure) -> None:
    """Of the scopes that hold an FP8 layer. Hooks play no part: each call looks for them."""
    # A LoRA layer may be a scope itself, and must not run otherwise in its first call than later.
    scopes.take_in_adapters()
    shared = defaultdict(list)
    for group in found.groups:
        if len(group.readers) > 1 and all(map(runs_in_fp8, group.readers)):
            shared[group.owner].append(_names(group))
    for scope in found.scopes:
        if not any(map(runs_in_fp8, scope.modules())):
            continue
        if not isinstance(scope, classes.SELF_FUSING):
            _mark(scope, _scope_class, shared[scope])
        for module in filter(structure.is_norm, scope.modules()):
            # A scope sees the functions that PyTorch's own norms call.
            forward = classes.original_class(module).forward
            if not forward.__module__.startswith("torch."):
                _mark(
                    module, _norm_class, norms.describe(module, forward, structure.width_of(module))
                )


def unfuse(model: torch.nn.Module) -> None:
    for module in model.modules():
        classes.unfuse_head(module)
        vars(module).pop(COPIES_INPUTS, None)
        # A class that others have put on top since has to stay. Without the attribute, the forward
        # beneath it is the original one.
        if vars(module).pop(FUSED, None) is not None:
            classes.change_class(module, lambda kind: classes.ORIGINALS.get(kind, kind))


def _package(function: Any) -> str:
    return str(getattr(function, "__globals__", {}).get("__name__")).partition(".")[0]


def patched_by_liger(model: torch.nn.Module, found: structure.Structure) -> Iterator[str]:
    """The parts of scopes whose arithmetic is hidden in Liger's kernels."""
    parts = {part for scope in found.scopes for part in scope.modules()}
    for name, module in model.named_modules():
        forward = vars(module).get("forward", classes.original_forward(module))
        rotary = getattr(forward, "__globals__", {}).get("apply_rotary_pos_emb")
        if module in parts and "liger_kernel" in (_package(forward), _package(rotary)):
            yield name
