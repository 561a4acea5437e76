"""Writes a transformers model as an FP8 checkpoint."""

import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from octavo._checkpoint import config as configs
from octavo._checkpoint import schemes
from octavo._checkpoint.errors import CheckpointError, reported_by
from octavo._checkpoint.formats import FORMATS, Encoder
from octavo._checkpoint.json_file import write_json
from octavo._checkpoint.names import Names, Place
from octavo._checkpoint.staging import check_destination, staged
from octavo._checkpoint.writer import ShardWriter, is_weights_file
from octavo._checks import check_choice, is_wrapper
from octavo._convert import freezing
from octavo._convert.frozen import Frozen, Layout
from octavo._granularity import Granularity
from octavo._weight import FrozenWeight

CONV1D_NOTE = "only octavo.load reads the result, since transformers and vLLM have no FP8 Conv1D"


def _check_model(model: Any) -> None:
    home = sys.modules.get("transformers.modeling_utils")
    kind = type(model).__name__
    if any(hasattr(module, "base_layer") for module in getattr(model, "modules", list)()):
        raise TypeError(
            f"octavo.save: the {kind} has adapters, for which FP8 checkpoints have no place; save "
            "them with peft's save_pretrained, and the model without them"
        )
    if home is None or not isinstance(model, home.PreTrainedModel):
        raise TypeError(
            f"octavo.save: model is a {kind}, but must be a model of transformers; for any other, "
            "save its state_dict"
        )


def _weights(model: Any, granularity: Granularity) -> dict[str, tuple[Any, str, Layout]]:
    """By their keys: the frozen ones or, if there are none, those that `freeze` would take."""
    modules = model.named_modules(remove_duplicate=False)
    layers = [(prefix, each, each._layouts) for prefix, each in modules if isinstance(each, Frozen)]
    if not layers:
        chosen = {layer for _, layer, obstacle in freezing.candidates(model) if obstacle is None}
        layers = [
            (prefix, each, freezing.layouts_of(each, granularity))
            for prefix, each in model.named_modules(remove_duplicate=False)
            if each in chosen
        ]
    return {
        f"{prefix}.{name}": (layer, name, layout)
        for prefix, layer, layouts in layers
        for name, layout in layouts.items()
    }


def _own_keys(model: Any, state: dict[str, Tensor]) -> list[str]:
    """Without frozen layers' scales, and without the weights that a reader ties again."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    skipped = {key for key, source in tied.items() if state.get(key) is state.get(source)}
    for prefix, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, Frozen):
            skipped |= {
                f"{prefix}.{name}" for name in layer._fixed_dtypes() if name in layer._buffers
            }
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or is_wrapper(type(tensor)):
            raise CheckpointError(
                f"{key} is sharded, offloaded or no tensor; gather the model first"
            )
        if ".parametrizations." in key:
            raise CheckpointError(f"{key} belongs to a parametrization; remove that first")
    return [key for key in state if key not in skipped]


def _piece(weight: FrozenWeight, place: Place, parts: int, key: str) -> FrozenWeight:
    if place.expert is None:
        return weight
    if parts != weight.parts and (
        weight.input_scale is not None or not weight.has_scales_for(parts)
    ):
        raise CheckpointError(f"{key} is scaled as a whole, but this model's checkpoints split it")
    codes, scale, *_, static = weight.split(parts)[place.part]
    return FrozenWeight(
        codes[place.expert],
        scale[place.expert].squeeze() if weight.granularity == "tensor" else scale[place.expert],
        weight.granularity,
        input_scale=None if static is None else static[place.expert],
    )


def _tensors(model: Any, encoder: Encoder, granularity: Granularity) -> Iterator[dict[str, Tensor]]:
    names, weights = Names(model), _weights(model, granularity)
    for key, places in names.to_write(_own_keys(model, names.state)).items():
        parts = 1 + max(place.part for _, place in places)
        if key not in weights:
            for name, place in places:
                tensor = names.state[key]
                if place.expert is not None:
                    tensor = tensor[place.expert].chunk(parts)[place.part]
                encoder.note_plain(name, key, tensor)
                yield {name: tensor}
            continue
        layer, attribute, layout = weights[key]
        if isinstance(layer, Frozen):
            weight = layer._weight(attribute)
        else:
            weight = freezing.quantized_weight(names.state[key], layout)
        for name, place in places:
            turned = layout.is_transposed and weight.codes.dim() == 3
            yield encoder.encode(name, key, _piece(weight, place, parts, key), turned)


def _config(model: Any, encoder: Encoder) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(model.config.to_json_string())
    schemes.take_settings(fields)
    floats = (each for each in model.parameters() if each.is_floating_point() and each.itemsize > 1)
    dtype = next(floats, torch.empty(0)).dtype
    kinds = type(model).__mro__
    # FSDP and others put classes of their own on top.
    kind = next(
        (each for each in kinds if each.__module__.startswith("transformers.models.")), kinds[0]
    )
    return fields | {
        "architectures": [kind.__name__],
        "dtype": str(dtype).removeprefix("torch."),
        schemes.KEY: encoder.settings(),
    }


def save(
    model: torch.nn.Module,
    folder: str | os.PathLike[str],
    *,
    format: str = "compressed-tensors",
    overwrite: bool = False,
) -> None:
    """Writes a transformers model as FP8 safetensors, which transformers and vLLM read.

    Frozen weights are written bit for bit. A model without any is quantized on the way, and stays
    as it is. The folder appears whole or not at all.

    Args:
        model: A model of transformers, on any device.
        folder: A new or empty one, unless `overwrite` is set.
        format: "compressed-tensors", or "fp8" for blocks of (128, 128).
        overwrite: Replaces the checkpoint in `folder`. Other files there, as a tokenizer's, stay.
    """
    model = getattr(model, "_orig_mod", model)
    _check_model(model)
    check_choice("save", "format", format, FORMATS)
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(
            f"octavo.save: folder is a {type(folder).__name__}, but must be a str or a path"
        )
    check_destination(Path(folder), overwrite, "pass overwrite=True to replace its checkpoint")
    encoder = Encoder(model, format)
    is_bounded = False
    with reported_by("save"), torch.no_grad():
        for key, (layer, name, _) in _weights(model, FORMATS[format]).items():
            if isinstance(layer, Frozen):
                weight = layer._weight(name)
                encoder.check(key, weight.granularity, weight.input_scale is not None)
                is_bounded |= weight.amax_limit is not None
        with staged(Path(folder), overwrite, is_weights_file) as partial:
            writer = ShardWriter(partial)
            for tensors in _tensors(model, encoder, FORMATS[format]):
                writer.add(tensors)
            writer.finish()
            if (generation := getattr(model, "generation_config", None)) is not None:
                write_json(
                    partial / configs.GENERATION_FILE, json.loads(generation.to_json_string())
                )
            write_json(partial / configs.FILE_NAME, _config(model, encoder))
    if encoder.unusual:
        warnings.warn(f"octavo.save: {CONV1D_NOTE}", stacklevel=2)
    if is_bounded:
        warnings.warn(
            "octavo.save: the format has no bound on inputs, so that is not kept", stacklevel=2
        )
