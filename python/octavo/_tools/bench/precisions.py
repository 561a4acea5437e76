"""Puts a bf16 module into the precision that a contender runs it in."""

import warnings
from dataclasses import replace
from importlib import import_module

import torch
from torch.nn import Module

from octavo import convert


def to_bf16(module: Module) -> Module:
    return module


def to_octavo(recipe: str, module: Module) -> Module:
    """Converts every layer, whether it gains or not."""
    return convert(module, recipe, force=True)


def to_octavo_where_it_gains(tokens: int, module: Module) -> Module:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "octavo.convert left the model")
        return convert(module, tokens=tokens)


def to_octavo_as_users_would(tokens: int, device: torch.device, module: Module) -> Module:
    """`convert` with its defaults on a GPU. A CPU's sizes never gain, so there it is forced."""
    if device.type == "cuda":
        return to_octavo_where_it_gains(tokens, module)
    return to_octavo("rowwise", module)


def to_torchao(recipe: str, module: Module) -> Module:
    float8 = import_module("torchao.float8")
    on_cpu = next(module.parameters()).is_cpu
    config = replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=on_cpu)
    converted: Module = float8.convert_to_float8_training(module, config=config)
    return converted
