"""What peft's adapters ask of a frozen layer, beyond calling it."""

import torch

from octavo._models.convert import classes


def refusal(name: str) -> RuntimeError:
    return RuntimeError(
        f"octavo.freeze: {name} is parametrized, but it is frozen in FP8, and its codes would be "
        "taken for its values; adapt it with peft's LoRA, which takes linear layers as "
        "target_modules and transformers' experts as target_parameters, or call "
        "octavo.unfreeze(model) first"
    )


def with_dora(model: torch.nn.Module) -> set[torch.nn.Module]:
    """The layers whose weight DoRA reads at each call."""
    return {
        base
        for adapter in model.modules()
        if (base := classes.child_named(adapter, "base_layer")) is not None
        and any(vars(adapter).get("use_dora", {}).values())
    }
