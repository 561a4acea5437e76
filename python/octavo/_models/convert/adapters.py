"""What peft's adapters ask of a frozen layer, beyond calling it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from octavo._bridge.checks import FLOAT_DTYPES
from octavo._bridge.frozen_codes import FrozenCodes


def refusal(name: str) -> RuntimeError:
    return RuntimeError(
        f"octavo.freeze: {name} is parametrized, but it is frozen in FP8, and its codes would be "
        "taken for its values; adapt linear layers with LoRA's target_modules, and experts of "
        "transformers with adapters in float32, or call octavo.unfreeze(model) first"
    )


@functools.cache
def allow_lora_on_experts() -> None:
    """peft parametrizes a stack at each call, and frozen experts only read the update from that.

    PyTorch would try the parametrization on the codes, and swap their wrapper with itself, which
    fails once Dynamo has seen it. So a placeholder takes the weight's place meanwhile.
    """
    register = parametrize.register_parametrization

    @functools.wraps(register)
    def register_untried(
        module: Any, tensor_name: str, parametrization: Any, *, unsafe: bool = False
    ) -> Any:
        held = module._parameters.get(tensor_name)
        if not isinstance(held, FrozenCodes) or not hasattr(parametrization, "delta_weight"):
            return register(module, tensor_name, parametrization, unsafe=unsafe)
        module._parameters[tensor_name] = torch.nn.Parameter(torch.empty(0))
        register(module, tensor_name, parametrization, unsafe=True)
        module.parametrizations[tensor_name].original = held
        return module

    parametrize.register_parametrization = register_untried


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
