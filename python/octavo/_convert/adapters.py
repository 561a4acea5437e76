"""What peft's adapters ask of a frozen layer, beyond calling it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from octavo._checks import FLOAT_DTYPES


def refusal(name: str) -> RuntimeError:
    return RuntimeError(
        f"octavo.freeze: {name} is parametrized, but it is frozen in FP8, and its codes would be "
        "taken for its values; adapt linear layers with LoRA's target_modules, and experts of "
        "transformers with adapters in float32"
    )


def update_of(experts: Any, name: str) -> Tensor | None:
    """What LoRA adds to a stack. peft would add it to the codes, which lack their scales."""
    if not parametrize.is_parametrized(experts, name):
        return None
    first, *others = experts.parametrizations[name]
    update: Tensor | None = getattr(first, "delta_weight", None)
    if others or update is None or update.dtype not in FLOAT_DTYPES:
        raise refusal(name)
    return update


def with_dora(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The layers whose weight DoRA reads at each call."""
    return {
        base
        for adapter in model.modules()
        if (base := adapter._modules.get("base_layer")) is not None
        and any(vars(adapter).get("use_dora", {}).values())
    }
