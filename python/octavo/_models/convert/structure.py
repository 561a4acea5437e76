"""Reads from a model at rest where fusions may occur. Its calls decide which of them do."""

import dis
import functools
import inspect
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from octavo._layers import fused
from octavo._models.convert import classes, pretrained
from octavo.nn._fusion import norms

_LISTS = (torch.nn.ModuleList, torch.nn.ModuleDict)
_TORCH_NORMS = (torch.nn.LayerNorm, torch.nn.RMSNorm)
# For a norm without parameters, whose width only its input tells.
_ANY_WIDTH = 64


class Group(NamedTuple):
    """Linear layers that are expected to run as one block."""

    owner: torch.nn.Module
    readers: list[torch.nn.Module]
    """Those that read the block's input."""
    down: torch.nn.Module | None
    """The last layer of an MLP."""
    is_normalized: bool
    """Whether it takes in a norm that is spelled out, which costs PyTorch many kernels."""

    @property
    def layers(self) -> list[torch.nn.Module]:
        return self.readers if self.down is None else [*self.readers, self.down]


class Structure(NamedTuple):
    """Converting a model doesn't change it."""

    scopes: list[torch.nn.Module]
    groups: list[Group]
    """For the cost model, and for a compiler, which must know a layer's siblings at its call."""


def _is_linear(module: torch.nn.Module) -> bool:
    return classes.plain_base(module) is not None


def linear_children(owner: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """By name, and each from within its LoRA layer."""
    children: Any = {
        name: ("lora_A" in child._modules and classes.child_named(child, "base_layer")) or child
        for name, child in owner.named_children()
    }
    return {name: child for name, child in children.items() if _is_linear(child)}


def width_of(norm: torch.nn.Module) -> int:
    return next((len(parameter) for parameter in norm.parameters()), _ANY_WIDTH)


def is_norm(module: torch.nn.Module) -> bool:
    if any(True for _ in module.children()) or _is_linear(module):
        return False
    if any(is_lazy(parameter) or parameter.ndim != 1 for parameter in module.parameters()):
        return False
    if (forward := classes.original_forward(module)) is None:
        return False
    width = width_of(module)
    return isinstance(module, _TORCH_NORMS) or norms.form_of(module, forward, width) is not None


def _is_slow_norm(module: torch.nn.Module) -> bool:
    is_spelled_out = is_norm(module) and not isinstance(module, _TORCH_NORMS)
    return is_spelled_out and fused.can_fuse_rows(width_of(module))


def _can_be_scope(module: torch.nn.Module) -> bool:
    """Not the wrappers of PyTorch and of other libraries, which count on their own classes."""
    home = classes.original_class(module).__module__
    is_wrapper = home.startswith("torch.") and not home.startswith("torch.nn.modules.")
    return not (is_wrapper or isinstance(module, _LISTS) or pretrained.is_saver(module))


def scopes(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The largest modules that hold no stack of blocks, and the parents of several layers.

    A hook keeps the modules around it from fusing, and the smaller scopes then still do.
    """
    found: dict[torch.nn.Module, None] = {}

    @functools.cache
    def layer_count(module: torch.nn.Module) -> int:
        return 1 if _is_linear(module) else sum(map(layer_count, module.children()))

    @functools.cache
    def holds_stack(module: torch.nn.Module) -> bool:
        blocks = sum(layer_count(child) > 1 for child in module.children())
        if isinstance(module, (*_LISTS, torch.nn.Sequential)) and blocks > 0:
            return blocks > 1 or isinstance(module, _LISTS)
        return any(map(holds_stack, module.children()))

    @functools.cache
    def visit(module: torch.nn.Module, is_within: bool) -> None:
        if _is_linear(module) or layer_count(module) == 0:
            return
        is_wanted = not is_within or len(linear_children(module)) > 1
        if is_wanted and _can_be_scope(module) and not holds_stack(module):
            found[module], is_within = None, True
        for child in module.children():
            visit(child, is_within)

    visit(model, False)
    in_order = list(found)
    # Recursive closures form cycles, which would keep the model in memory until a collection.
    for clear in (found.clear, layer_count.cache_clear, holds_stack.cache_clear, visit.cache_clear):
        clear()
    return in_order


@functools.cache
def _variables_read(forward: Any) -> dict[str, tuple[str, int]]:
    """For each `self.name(variable)` in its code, the variable and how often it was set before."""
    function = inspect.unwrap(forward)
    steps = list(dis.get_instructions(function)) if inspect.isfunction(function) else []
    stores: Counter[str] = Counter()
    found = {}
    for step, argument, call in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname.startswith("STORE_FAST"):
            stores[step.argval if isinstance(step.argval, str) else step.argval[0]] += 1
        elif argument.opname.startswith("LOAD_FAST") and "CALL" in call.opname:
            found[step.argval] = argument.argval, stores[argument.argval]
    return found


def _readers(owner: torch.nn.Module) -> list[list[torch.nn.Module]]:
    """The linear children that its code gives one variable, in the order of their calls."""
    children = linear_children(owner)
    alike = defaultdict(list)
    for name, variable in _variables_read(classes.original_forward(owner)).items():
        if name in children:
            alike[variable, classes.features(children[name])[0]].append(children[name])
    return [layers[: fused.MAX_LAYERS] for layers in alike.values() if len(layers) > 1]


def _mlp(layers: list[Any], shared: list[list[Any]]) -> tuple[list[Any], Any] | None:
    """The first layers and the last, if the widths are those of an MLP."""
    first = shared[0] if len(layers) == 3 and shared else layers[:1]
    others = [layer for layer in layers if layer not in first]
    if len(others) != 1 or len(first) > 2:
        return None
    hidden, features = classes.features(others[0])
    widths = [classes.features(layer)[1] for layer in first]
    fits = widths in ([hidden], [hidden, hidden], [2 * hidden]) and fused.can_fuse_gate(hidden)
    return (first, others[0]) if fits and features == classes.features(first[0])[0] else None


def _groups(all_scopes: list[torch.nn.Module]) -> Iterator[Group]:
    seen = set()
    for scope in all_scopes:
        if scope in seen:
            continue
        parts = list(scope.modules())
        seen.update(parts)
        has_norm = any(map(_is_slow_norm, parts))
        for owner in parts:
            layers, shared = list(linear_children(owner).values()), _readers(owner)
            # After a ReLU, bf16 saves as little as the fused block, so its layers are judged alone.
            is_rectified = any(isinstance(each, torch.nn.ReLU) for each in owner.children())
            if not is_rectified and (mlp := _mlp(layers, shared)):
                yield Group(owner, *mlp, has_norm)
            else:
                yield from (Group(owner, readers, None, has_norm) for readers in shared)


def of(model: torch.nn.Module) -> Structure:
    found = scopes(model)
    return Structure(found, list(_groups(found)))
