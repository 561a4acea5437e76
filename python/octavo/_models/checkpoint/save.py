"""Writes a transformers model as an FP8 checkpoint."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch

from octavo._bridge.checks import check_choice, wrong_type
from octavo._bridge.torch_internals import uncompiled
from octavo._models.checkpoint import config as configs
from octavo._models.checkpoint import schemes
from octavo._models.checkpoint.destination import staged_save
from octavo._models.checkpoint.errors import reported_by
from octavo._models.checkpoint.formats import FORMATS, Encoder
from octavo._models.checkpoint.json_file import write_json
from octavo._models.checkpoint.model_tensors import ModelTensors
from octavo._models.checkpoint.staging import check_destination
from octavo._models.checkpoint.writer import ShardWriter
from octavo._models.convert.pretrained import is_pretrained


def _check_model(model: Any) -> None:
    kind = type(model).__name__
    if any(hasattr(module, "base_layer") for module in getattr(model, "modules", list)()):
        raise TypeError(
            f"octavo.save: the {kind} has adapters, for which FP8 checkpoints have no place; save "
            "them with peft's save_pretrained, and the model without them"
        )
    if not is_pretrained(model):
        wanted = "a model of transformers; for any other, save its state_dict"
        raise wrong_type("save", "model", model, wanted)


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
    as it is. A weight that those readers would misread in FP8 is written in float, with a warning.
    The folder appears whole or not at all.

    Args:
        model: A model of transformers, on any device.
        folder: A new or empty one, unless `overwrite` is set.
        format: "compressed-tensors", or "fp8" for blocks of (128, 128).
        overwrite: Replaces the checkpoint in `folder`. Other files there, as a tokenizer's, stay.
    """
    model = uncompiled(model)
    _check_model(model)
    check_choice("save", "format", format, FORMATS)
    if not isinstance(folder, str | os.PathLike):
        raise wrong_type("save", "folder", folder, "a str or a path")
    folder = Path(folder)
    check_destination(folder, overwrite, "pass overwrite=True to replace its checkpoint")
    with reported_by("save"), torch.no_grad():
        tensors = ModelTensors(model, format)
        for note in tensors.encoder.notes:
            warnings.warn(f"octavo.save: {note}", stacklevel=2)
        with staged_save(model, folder, overwrite) as partial:
            writer = ShardWriter(partial)
            for together in tensors:
                writer.add(together)
            writer.finish()
            if (generation := getattr(model, "generation_config", None)) is not None:
                fields = json.loads(generation.to_json_string())
                write_json(partial / configs.GENERATION_FILE, fields)
            configs.write_config(partial, _config(model, tensors.encoder))
