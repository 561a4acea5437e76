"""Chooses the weights that FSDP2 gathers in FP8, and keeps their wrapper out of checkpoints."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo import nn
from octavo._bridge import gathered, torch_internals
from octavo._bridge.checks import PLAIN_TYPES, is_dtensor, with_local
from octavo._models.convert import adapters, classes
from octavo._models.convert.arguments import Model, check_model
from octavo._models.convert.freezing import layouts_of
from octavo._models.convert.weight_readers import with_read_weight
from octavo.distributed._shard import ShardedWeight, unwrapped

Place = tuple[torch.nn.Module, str]

_OPERATION = "distributed.enable_fp8_all_gather"


def _local(tensor: Any) -> Any:
    return torch_internals.local_tensor(tensor) if is_dtensor(tensor) else tensor


def _map_local(change: Callable[[Tensor], Tensor], tensor: Any) -> Any:
    """A tensor that shares the memory of `tensor`, and is a DTensor if that is one."""
    local = change(_local(tensor).detach())
    return with_local(tensor, local) if is_dtensor(tensor) else local


def _wrapped_keys(layer: torch.nn.Module, state: dict[str, Any], prefix: str) -> list[str]:
    own = layer._parameters.items()
    keys = (prefix + name for name, weight in own if isinstance(_local(weight), ShardedWeight))
    return [key for key in keys if isinstance(state.get(key), Tensor)]


def _save_plain(layer: torch.nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in _wrapped_keys(layer, state, prefix):
        # With keep_vars, the parameter itself is wanted.
        if not isinstance(state[key], torch.nn.Parameter):
            state[key] = _map_local(unwrapped, state[key])


def _assign_wrapped(
    layer: torch.nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    if metadata.get("assign_to_params_buffers"):
        for key in _wrapped_keys(layer, state, prefix):
            state[key] = _map_local(lambda local: ShardedWeight(unwrapped(local)), state[key])


def _places_that_take_fp8(model: torch.nn.Module) -> set[Place]:
    needs_values = with_read_weight(model) | adapters.with_dora(model)
    for module in model.modules():
        # Its sparse backward pass casts the weights by columns.
        if isinstance(module, nn.SparseMLP):
            needs_values.update(module.modules())
    return {
        (layer, name)
        for layer in model.modules()
        if classes.is_fp8(layer) and layer.recipe == gathered.RECIPE and layer not in needs_values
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


def _is_of_fsdp1_or_deepspeed(weight: Tensor) -> bool:
    return torch_internals.is_flattened_by_fsdp1(weight) or "ds_id" in vars(weight)


def _wrap_in_place(weight: Any, name: str) -> None:
    """The parameter stays the same object, so an optimizer made earlier goes on training it."""
    wrapped = torch.nn.Parameter(_map_local(ShardedWeight, weight), weight.requires_grad)
    wrapped.grad = weight.grad
    wrapped.__dict__ = vars(weight) | vars(wrapped)
    try:
        torch.utils.swap_tensors(weight, wrapped)
    except RuntimeError as error:
        raise RuntimeError(
            f"octavo.{_OPERATION}: {name} is held by a view, an autograd graph or compiled code, "
            "but must be free to change its class; call it right after convert"
        ) from error
    torch_internals.rebind_gradient_hooks(weight)


def _check_ready(model: torch.nn.Module) -> None:
    check_model(_OPERATION, model)
    for name, module in model.named_modules():
        if any(map(classes.is_fsdp_class, type(module).__mro__[:-1])):
            raise ValueError(
                f"octavo.{_OPERATION}: {name or 'the model'} is sharded already; call it after "
                "convert, and before fully_shard"
            )
        if any(map(_is_of_fsdp1_or_deepspeed, module.parameters(recurse=False))):
            raise ValueError(
                f"octavo.{_OPERATION}: {name or 'the model'} is sharded by FSDP1 or DeepSpeed, but "
                "only FSDP2 can gather in FP8; use fully_shard, or leave this call out"
            )
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise ValueError(
                f"octavo.{_OPERATION}: {name or 'the model'} is a DistributedDataParallel, which "
                "gathers no weights; it is for fully_shard"
            )
    recipes = {str(module.recipe) for module in model.modules() if classes.is_fp8(module)}
    if recipes and gathered.RECIPE not in recipes:
        raise ValueError(
            f"octavo.{_OPERATION}: the model's recipe is {min(recipes)!r}, but must be "
            f"{gathered.RECIPE!r}, whose scales each rank can find alone"
        )


def enable_fp8_all_gather(model: Model) -> Model:
    """Makes FSDP2 gather the weights of "rowwise" layers in FP8, and returns `model`.

    That takes half the bytes of bf16, and gives the same products. Call it after `convert` and
    before `fully_shard`. The parameters stay the same objects.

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
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    for weight, holders in chosen.items():
        if isinstance(_local(weight), ShardedWeight):
            continue
        _wrap_in_place(weight, names[weight])
        for layer, _ in holders:
            if _save_plain not in torch_internals.state_dict_hooks(layer):
                layer.register_state_dict_post_hook(_save_plain)
                layer.register_load_state_dict_pre_hook(_assign_wrapped)
    return model
