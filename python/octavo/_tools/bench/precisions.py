"""Puts a bf16 module into the precision that a contender runs it in."""

import warnings
from dataclasses import replace
from importlib import import_module
from typing import Any, cast

import torch
from torch.nn import Module

from octavo import convert


def to_bf16(module: Module) -> Module:
    return module


def to_octavo(recipe: str, module: Module) -> Module:
    """Converts every layer, whether it gains or not."""
    return convert(module, recipe, force=True)


def to_octavo_where_it_gains(tokens: int, module: Module, recipe: str = "rowwise") -> Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "octavo.convert left the model")
        return convert(module, recipe, tokens=tokens)


def to_octavo_as_users_would(
    tokens: int, device: torch.device, module: Module, recipe: str = "rowwise"
) -> Module:
    """`convert` with its defaults on a GPU. A CPU's sizes never gain, so there it is forced."""
    if device.type == "cuda":
        return to_octavo_where_it_gains(tokens, module, recipe)
    return to_octavo(recipe, module)


def to_torchao(recipe: str, module: Module, **options: object) -> Module:
    float8 = import_module("torchao.float8")
    on_cpu = next(module.parameters()).is_cpu
    config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=on_cpu)
    converted: Module = float8.convert_to_float8_training(module, config=config, **options)
    return converted


def to_torchao_in_layers(model: Any) -> Module:
    """Its default recipe, on the layers of a language model's backbone that its kernels take."""

    def takes(layer: Module, name: str) -> bool:
        is_router = name.endswith(("gate", "router"))
        return not is_router and all(size % 16 == 0 for size in layer.get_parameter("weight").shape)

    to_torchao("tensorwise", model.base_model, module_filter_fn=takes)
    return cast(Module, model)


def to_liger(model: Any) -> Module:
    """A model of Liger's classes, with these weights. Its patches last as long as the process."""
    liger = import_module("liger_kernel.transformers")
    kind = model.config.model_type
    if (
        kind
        not in import_module("liger_kernel.transformers.monkey_patch").MODEL_TYPE_TO_APPLY_LIGER_FN
    ):
        raise NotImplementedError(f"Liger has no kernels for {kind}")
    # Patching the instance would miss some classes, such as the norms of q and k.
    with model.device:
        patched: Module = liger.AutoLigerKernelForCausalLM.from_config(
            model.config, dtype=model.dtype
        )
    patched.load_state_dict(model.state_dict())
    return patched
