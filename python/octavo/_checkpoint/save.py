"""Writes a transformers model as an FP8 checkpoint."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from octavo._checkpoint import config as configs
from octavo._checkpoint import schemes
from octavo._checkpoint.errors import reported_by
from octavo._checkpoint.formats import FORMATS, Encoder
from octavo._checkpoint.json_file import write_json
from octavo._checkpoint.model_tensors import model_tensors
from octavo._checkpoint.shards import weight_files
from octavo._checkpoint.staging import check_destination, staged
from octavo._checkpoint.writer import ShardWriter
from octavo._checks import check_choice
from octavo._convert.pretrained import is_pretrained


def _check_model(model: Any) -> None:
    kind = type(model).__name__
    if any(hasattr(module, "base_layer") for module in getattr(model, "modules", list)()):
        raise TypeError(
            f"octavo.save: the {kind} has adapters, for which FP8 checkpoints have no place; save "
            "them with peft's save_pretrained, and the model without them"
        )
    if not is_pretrained(model):
        raise TypeError(
            f"octavo.save: model is a {kind}, but must be a model of transformers; for any other, "
            "save its state_dict"
        )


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
    folder = Path(folder)
    check_destination(folder, overwrite, "pass overwrite=True to replace its checkpoint")
    encoder = Encoder(model, format)
    replaced = {*weight_files(folder), configs.GENERATION_FILE}
    with reported_by("save"), torch.no_grad(), staged(folder, overwrite, replaced) as partial:
        writer = ShardWriter(partial)
        for tensors in model_tensors(model, encoder, FORMATS[format]):
            writer.add(tensors)
        writer.finish()
        if (generation := getattr(model, "generation_config", None)) is not None:
            write_json(partial / configs.GENERATION_FILE, json.loads(generation.to_json_string()))
        write_json(partial / configs.FILE_NAME, _config(model, encoder))
    for caveat in encoder.caveats:
        warnings.warn(f"octavo.save: {caveat}", stacklevel=2)
