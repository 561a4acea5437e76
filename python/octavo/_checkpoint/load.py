"""Opens an FP8 checkpoint as a transformers model with frozen layers."""

import importlib
import os
import warnings
from collections import defaultdict
from typing import Any

import torch

from octavo._checkpoint import config as configs
from octavo._checkpoint.errors import CheckpointError, about, first_sentence, reported_by
from octavo._checkpoint.filling import Filling
from octavo._checkpoint.json_file import read_json
from octavo._checkpoint.schemes import read_scheme, take_settings
from octavo._checkpoint.shards import Shards
from octavo._checkpoint.skeleton import build_model
from octavo._checkpoint.source import Source
from octavo._checkpoint.stored import StoredWeights
from octavo._checks import FLOAT_DTYPES, check_dtype
from octavo._convert import freezing

_STORED_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def _own_dtype(fields: dict[str, Any], shards: Shards) -> torch.dtype:
    """The config's, or else that of most of the stored floats."""
    named = fields.get("dtype") or fields.get("torch_dtype")
    for dtype in FLOAT_DTYPES:
        if str(dtype) == f"torch.{named}":
            return dtype
    elements: dict[torch.dtype, int] = defaultdict(int)
    for _, stored, shape in shards.entries.values():
        if stored in _STORED_DTYPES:
            elements[_STORED_DTYPES[stored]] += torch.Size(shape).numel()
    return max(elements, key=elements.__getitem__, default=torch.bfloat16)


def _add_generation_config(model: Any, source: Source) -> None:
    path = source.fetch([configs.GENERATION_FILE]) / configs.GENERATION_FILE
    if not model.can_generate() or not path.exists():
        return
    transformers: Any = importlib.import_module("transformers")
    with about(path):
        fields = read_json(path, configs.MOST_BYTES)
        try:
            model.generation_config = transformers.GenerationConfig.from_dict(fields)
        except (TypeError, ValueError, AttributeError) as error:
            raise CheckpointError(f"transformers refuses it ({first_sentence(error)})") from error


def _warn(source: Source, names: list[str], what: str) -> None:
    if names:
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        warnings.warn(f"octavo.load: in {source.name!r}, {names[0]!r}{more} {what}", stacklevel=3)


def _checked_device(device: torch.device | str | int | None) -> torch.device:
    try:
        return torch.get_default_device() if device is None else torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"octavo.load: device is {device!r}, but must be one device, such as 'cuda:0'; to "
            "spread a model, load it on 'cpu' and call accelerate's dispatch_model"
        ) from error


def load(
    folder_or_hub_name: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    fuse: bool = True,
) -> torch.nn.Module:
    """The transformers model of an FP8 checkpoint, with frozen layers and in `eval` mode.

    It reads "compressed-tensors", "fp8" and "fbgemm_fp8", one tensor at a time. Nothing is
    unpickled, and no code from the checkpoint is run.

    Args:
        folder_or_hub_name: A folder with a config.json and safetensors, or a name on the hub.
        device: Where the model goes; PyTorch's default device unless given.
        dtype: Of all that isn't FP8; the checkpoint's own unless given.
        fuse: As for `convert`.
    """
    if not isinstance(folder_or_hub_name, str | os.PathLike):
        kind = type(folder_or_hub_name).__name__
        raise TypeError(f"octavo.load: folder_or_hub_name is a {kind}, but must be a str or a path")
    if dtype is not None:
        check_dtype("load", "dtype", dtype, FLOAT_DTYPES)
    place = _checked_device(device)
    with reported_by("load"), torch.device("cpu"):
        source = Source(folder_or_hub_name)
        path = source.fetch([configs.FILE_NAME]) / configs.FILE_NAME
        with about(path):
            fields = configs.read_config_file(path)
            scheme = read_scheme(take_settings(fields))
        shards = Shards(source)
        stored = StoredWeights(shards, scheme)
        with about(path):
            model: Any = build_model(fields, dtype or _own_dtype(fields, shards))
        _add_generation_config(model, source)
        filling = Filling(model, stored, place)
        filling.run()
    _warn(source, filling.unused, "found no place in the model")
    _warn(source, filling.dequantized, "had to be dequantized, since such layers can't be frozen")
    model.name_or_path = model.config.name_or_path = source.name
    freezing.connect(model, fuse)
    return model.eval()  # type: ignore[no-any-return]
