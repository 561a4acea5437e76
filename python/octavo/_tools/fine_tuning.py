"""The adapters that `advise --lora` and `bench step` put on a model."""

from importlib import import_module

from torch.nn import Module

MAX_RANK = 1024


def with_lora(model: Module, rank: int) -> Module:
    """peft's wrapper, with an adapter in float32 on every linear layer but the head."""
    peft = import_module("peft")
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    adapted: Module = peft.get_peft_model(model, config)
    return adapted
