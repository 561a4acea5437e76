"""Chooses the weights that FSDP2 gathers in FP8, and keeps their wrapper out of checkpoints."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo import _gathered, nn
from octavo._checks import PLAIN_TYPES, is_dtensor
from octavo._convert import adapters, classes
from octavo._convert.arguments import Model, check_model
from octavo._convert.freezing import layouts_of
from octavo._convert.weight_readers import with_read_weight
from octavo.distributed._shard import ShardedWeight, unwrapped

Place = tuple[torch.nn.Module, str]

_OPERATION = "distributed.enable_fp8_all_gather"


def _local(tensor: Any) -> Any:
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def _with_local(change: Callable[[Tensor], Tensor], tensor: Any) -> Any:
    """A tensor that shares the memory of `tensor`, and is a DTensor if that is one."""
    local = change(_local(tensor).detach())
    if not is_dtensor(tensor):
        return local
    layout = {"shape": tensor.shape, "stride": tensor.stride()}
    return type(tensor).from_local(local, tensor.device_mesh, tensor.placements, **layout)


def _wrapped_keys(layer: torch.nn.Module, state: dict[str, Any], prefix: str) -> list[str]:
    own = layer._parameters.items()
    keys = (prefix + name for name, weight in own if isinstance(_local(weight), ShardedWeight))
    return [key for key in keys if isinstance(state.get(key), Tensor)]


def _save_plain(layer: torch.nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in _wrapped_keys(layer, state, prefix):
        # With keep_vars, the parameter itself is wanted.
        if not isinstance(state[key], torch.nn.Parameter):
            state[key] = _with_local(unwrapped, state[key])


def _assign_wrapped(
    layer: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    if metadata.get("assign_to_params_buffers"):
        for key in _wrapped_keys(layer, state, prefix):
            state[key] = _with_local(lambda local: ShardedWeight(unwrapped(local)), state[key])


def _places_that_take_fp8(model: torch.nn.Module) -> set[Place]:
    needs_values = with_read_weight(model) | adapters.with_dora(model)
    for module in model.modules():
        # Its sparse backward pass casts the weights by columns.
        if isinstance(module, nn.SparseMLP):
            needs_values.update(module.modules())
    return {
        (layer, name)
        for layer in model.modules()
        if classes.is_fp8(layer) and layer.recipe == _gathered.RECIPE and layer not in needs_values
        # Not Conv1D, of which every rank holds a part of each scale's values.
        if classes.plain_base(layer) in (None, torch.nn.Linear)
        if not torch.nn.utils.parametrize.is_parametrized(layer)
        for name in layouts_of(layer)
    }


def _chosen(model: torch.nn.Module) -> dict[Tensor, list[Place]]:
    """A tied weight is gathered once, so all its holders have to take FP8."""
    places: dict[Tensor, list[Place]] = defaultdict(list)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            places[weight].append((module, name))
    able = _places_that_take_fp8(model)
    return {
        weight: holders
        for weight, holders in places.items()
        if able.issuperset(holders) and type(_local(weight)) in (*PLAIN_TYPES, ShardedWeight)
    }


def _check_ready(model: torch.nn.Module) -> None:
    check_model(_OPERATION, model)
    for name, module in model.named_modules():
        if any(map(classes.is_fsdp_class, type(module).__mro__[:-1])):
            raise ValueError(
                f"octavo.{_OPERATION}: {name or 'the model'} is sharded already; call it after "
                "convert, and before fully_shard and the optimizer"
            )
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise ValueError(
                f"octavo.{_OPERATION}: {name or 'the model'} is a DistributedDataParallel, which "
                "gathers no weights; it is for fully_shard"
            )
    recipes = {str(module.recipe) for module in model.modules() if classes.is_fp8(module)}
    if recipes and _gathered.RECIPE not in recipes:
        raise ValueError(
            f"octavo.{_OPERATION}: the model's recipe is {min(recipes)!r}, but must be "
            f"{_gathered.RECIPE!r}, whose scales each rank can find alone"
        )


def enable_fp8_all_gather(model: Model) -> Model:
    """Makes FSDP2 gather the weights of "rowwise" layers in FP8, and returns `model`.

    That takes half the bytes of bf16, and gives the same products. It replaces those
    parameters, so call it after `convert`, and before `fully_shard` and the optimizer.

    A weight whose float values are needed is gathered as before: that of a `Conv1D` or an
    `nn.SparseMLP`, or one that is parametrized, tied to an embedding or read by another module.
    """
    _check_ready(model)
    chosen = _chosen(model)
    if not chosen:
        warnings.warn(
            f"octavo.{_OPERATION} found no weight to gather in FP8. It takes linear layers and "
            "experts that convert has switched to 'rowwise'.",
            stacklevel=2,
        )
    for weight, holders in chosen.items():
        if isinstance(_local(weight), ShardedWeight):
            continue
        wrapped = torch.nn.Parameter(_with_local(ShardedWeight, weight), weight.requires_grad)
        for layer, name in holders:
            layer.register_parameter(name, wrapped)
            if _save_plain not in layer._state_dict_hooks.values():
                layer.register_state_dict_post_hook(_save_plain)
                layer.register_load_state_dict_pre_hook(_assign_wrapped)
    return model
