"""Finds a model's linear layers and experts, and those among them that have to stay as they are."""

from collections.abc import Iterator

import torch

from octavo._checks import FLOAT_DTYPES
from octavo._convert import classes, stacks
from octavo._convert.frozen import Frozen

SPLIT_BY_TRANSFORMERS = "split by transformers' own parallelism"


def _role(parent: torch.nn.Module, name: str) -> str | None:
    """The job of a child that FP8 would harm or can't do."""
    if name == "lm_head":
        return "in an output head"
    beside_experts = any("experts" in sibling for sibling, _ in parent.named_children())
    if "router" in name or (beside_experts and name.endswith(("gate", "gating"))):
        return "in an expert router"
    if name.startswith("lora_"):
        return "in a LoRA adapter"
    if isinstance(parent, torch.nn.MultiheadAttention):
        return "in a MultiheadAttention, which never calls it"
    return None


def _protected(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """The modules inside a part with such a job, under whichever of their names."""
    parts: list[tuple[object, str | None]] = []
    for parent in model.modules():
        parts += [(child, _role(parent, name)) for name, child in parent._modules.items()]
        if callable(find_head := getattr(parent, "get_output_embeddings", None)):
            parts.append((find_head(), "in an output head"))
    return {
        module: role
        for part, role in parts
        if role is not None and isinstance(part, torch.nn.Module)
        for module in part.modules()
    }


def _own_obstacle(layer: torch.nn.Module) -> str | None:
    # Its wrapper holds the plain class's forward, whatever class the layer is given later.
    if getattr(vars(layer).get("forward"), "__name__", None) in ("tp_forward", "ep_forward"):
        return SPLIT_BY_TRANSFORMERS
    base = classes.plain_base(layer)
    is_expected = (
        type(layer).forward is base.forward if base else stacks.has_expected_forward(layer)
    )
    if "forward" in vars(layer) or not is_expected:
        return "with a forward of its own"
    if hasattr(layer, "recipe"):
        return "with a recipe attribute of its own"
    if any(map(torch.nn.parameter.is_lazy, layer.parameters())):
        return "lazy and not yet run"
    if any(parameter.dtype not in FLOAT_DTYPES for parameter in layer.parameters()):
        return "not in float32, float16 or bfloat16"
    return None if base else stacks.obstacle(layer)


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
