"""Gives frozen layers float weights again."""

from typing import Any

import torch
from torch.nn.utils import parametrize

from octavo._bridge.checks import FLOAT_DTYPES, check_dtype, is_dtensor
from octavo._models.convert import classes, dispatched, encoder_fast_path, fusion, stored_heads
from octavo._models.convert.arguments import Model, check_model
from octavo._models.convert.frozen import Frozen


def _obstacle(layer: Frozen) -> str | None:
    if any(map(classes.is_fsdp_class, type(layer).__mro__[:-1])) or any(
        is_dtensor(layer._parameters.get(name)) for name in layer._layouts
    ):
        return "is sharded; unfreeze the model before sharding it"
    if any(parametrize.is_parametrized(layer, name) for name in layer._layouts):
        return "is parametrized; unfreeze the model before parametrizing it"
    if not classes.can_make_plain(layer):
        return "has its class or forward wrapped, as by accelerate's hooks; undo that first"
    return None


def _make_plain(layer: Any, weights: dict[str, torch.nn.Parameter]) -> None:
    for name in layer._scale_names():
        delattr(layer, name)
    parameters = layer._parameters
    parameters.update(weights)
    for name in dict.fromkeys((*layer._parameter_order, *parameters)):
        if name in parameters:
            parameters[name] = parameters.pop(name)
    classes.change_class(layer, classes.ORIGINALS.__getitem__)
    del layer.compute_dtype, layer._amax_limit, layer._layouts, layer._parameter_order
    vars(layer).pop(dispatched.UNFUSED, None)


def unfreeze(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Makes `model`'s frozen layers plain ones with float weights, in place, and returns it.

    The weights are the codes times their scales. They are new parameters that require gradients,
    and are tied as before. To train them in FP8, call `convert`.

    Args:
        model: A module, which may be a bare layer, on any device.
        dtype: Of the weights; each layer's `compute_dtype` unless given. If it differs from that,
            the rest of the model follows, as by `model.to(dtype)`.
    """
    check_model("unfreeze", model)
    if dtype is not None:
        check_dtype("unfreeze", "dtype", dtype, FLOAT_DTYPES)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, Frozen)}
    for name, layer in layers.items():
        if (obstacle := _obstacle(layer)) is not None:
            raise ValueError(f"octavo.unfreeze: {name or 'the layer'} {obstacle}")
    if dtype is not None and any(layer.compute_dtype != dtype for layer in layers.values()):
        model.to(dtype)
    # Found first, because the codes are freed layer by layer, and their ids then used again.
    keys = [
        {name: id(each._parameters[name]) for name in each._layouts} for each in layers.values()
    ]
    weights: dict[int, torch.nn.Parameter] = {}
    for layer, own in zip(layers.values(), keys, strict=True):
        for name, key in own.items():
            if key not in weights:
                weights[key] = torch.nn.Parameter(layer._values(name))
        _make_plain(layer, {name: weights[key] for name, key in own.items()})
    if not any(map(classes.is_fp8, model.modules())):
        fusion.unfuse(model)
    encoder_fast_path.update(model)
    stored_heads.update(model)
    return model
