"""Finds a model's linear layers and experts, and those among them that have to stay as they are."""

from collections.abc import Iterator

import torch

from octavo._bridge.checks import FLOAT_DTYPES
from octavo._models.convert import classes, heads, stacks
from octavo._models.convert.frozen import Frozen

SPLIT_BY_TRANSFORMERS = "split by transformers' own parallelism"


def _role(parent: torch.nn.Module, name: str, beside_experts: bool) -> str | None:
    """The child's role, if it is one that FP8 would harm or can't fill."""
    if "router" in name or (beside_experts and name.endswith(("gate", "gating"))):
        return "in an expert router"
    if name.startswith("lora_"):
        return "in a LoRA adapter"
    if isinstance(parent, torch.nn.MultiheadAttention):
        return "in a MultiheadAttention, which never calls it"
    return None


def _protected(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """The modules inside a head or a child with a `_role`, under whichever of their names."""
    roles = dict.fromkeys(heads.find(model), "in an output head")
    for parent in model.modules():
        beside_experts = any("experts" in name for name, _ in parent.named_children())
        for name, child in parent._modules.items():
            if child is not None and (role := _role(parent, name, beside_experts)):
                roles |= dict.fromkeys(child.modules(), role)
    return roles


def _own_obstacle(layer: torch.nn.Module) -> str | None:
    # Its wrapper holds the plain class's forward, whatever class the layer is given later.
    if getattr(vars(layer).get("forward"), "__name__", None) in ("tp_forward", "ep_forward"):
        return SPLIT_BY_TRANSFORMERS
    base = classes.plain_base(layer)
    kind = type(layer)
    # A head that is fused with its loss computes what its original class does.
    if hasattr(kind, classes.FUSED_LOSS) and kind.forward is classes.own_class(layer).forward:
        kind = classes.original_class(layer)
    is_expected = kind.forward is base.forward if base else stacks.has_expected_forward(layer)
    if "forward" in vars(layer) or not is_expected:
        return "with a forward of its own"
    if hasattr(layer, "recipe"):
        return "with a recipe attribute of its own"
    if any(map(torch.nn.parameter.is_lazy, layer.parameters())):
        return "lazy and not yet run"
    if any(parameter.dtype not in FLOAT_DTYPES for parameter in layer.parameters()):
        return "not in float32, float16 or bfloat16"
    return None if base else stacks.obstacle(layer)


def is_plain_linear(layer: torch.nn.Linear) -> bool:
    """Whether a call of it is PyTorch's own product, in floats."""
    return not isinstance(layer, Frozen) and _own_obstacle(layer) is None


def layers(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str | None]]:
    """Each layer once: its full name, itself, and why it can't be converted, if so."""
    protected = _protected(model)
    for name, module in model.named_modules():
        if classes.is_fp8(module):
            yield name, module, None
        elif isinstance(module, Frozen):
            yield name, module, "frozen"
        elif classes.plain_base(module) is not None or stacks.is_stack(module):
            yield name, module, protected.get(module) or _own_obstacle(module)
