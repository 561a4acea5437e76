"""Finds and reads a transformers config, and refuses one that would take too long to build."""

import re
from pathlib import Path
from typing import Any

import torch

from octavo._bridge.checks import FLOAT_DTYPES
from octavo._models.checkpoint.errors import CheckpointError, quoted
from octavo._models.checkpoint.json_file import read_json, write_json
from octavo._models.checkpoint.source import hub_error, is_hub_name, is_inner_path

MAX_BYTES = 2**22
MAX_LAYERS = 1024
MAX_COUNT = 2**17
MAX_SIZE = 2**24

FILE_NAME = "config.json"
GENERATION_FILE = "generation_config.json"
#: Names the file of the weights, or of their index, where that isn't the usual one.
WEIGHTS_KEY = "transformers_weights"
# These name code or files that a written checkpoint doesn't have.
_POINTERS = ("auto_map", "custom_pipelines", "configuration_files", WEIGHTS_KEY)
_INNER_CONFIG = re.compile(r"config|coder$|args$|params$")
# The first pattern that ends a key gives its limit. transformers loops over counts in Python.
_LIMITS = {
    re.compile(r"(?<!per_)(layers?|depths?|num_blocks)$"): MAX_LAYERS,
    re.compile(r"(labels|experts|heads?)$"): MAX_COUNT,
    re.compile(
        r"((hidden|intermediate|vocab)_size|dim|d_model|embd|embeddings|positions)$"
    ): MAX_SIZE,
}
_POSITIVE = ("num_hidden_layers", "n_layer", "hidden_size", "n_embd", "num_attention_heads")
# These change no shape, and may name a kernel on the hub, which transformers would fetch and run.
_IMPLEMENTATION = re.compile(r"(attn|experts)_implementation")


def _locate(source: str) -> Path:
    path = Path(source)
    if path.is_dir():
        if not (path / FILE_NAME).is_file():
            raise CheckpointError(f"the folder has no {FILE_NAME}")
        return path / FILE_NAME
    if path.is_file():
        return path
    if path.exists():
        raise CheckpointError("it is a device or a pipe, but must be a file or a folder")
    if path.suffix.lower() == ".json" or not is_hub_name(source):
        raise CheckpointError("there is no such file or folder")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, FILE_NAME))
    # The hub's client passes on the errors of whichever HTTP library it uses.
    except Exception as error:
        raise hub_error(error, FILE_NAME) from error


def _check_number(key: str, number: float) -> None:
    most = next((most for pattern, most in _LIMITS.items() if pattern.search(key)), None)
    if most is not None and number > most:
        raise CheckpointError(f"{key} is {number}, but must be at most {most}")
    if key in _POSITIVE and number < 1:
        raise CheckpointError(f"{key} is {number}, but must be at least 1")


def _is_config(key: str, value: object) -> bool:
    """Other objects map names of the user's choice, such as labels, to anything."""
    return isinstance(value, dict) and (
        isinstance(value.get("model_type"), str) or bool(_INNER_CONFIG.search(key))
    )


def _check_sizes(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, int | float):
                _check_number(key, item)
            elif _is_config(key, item):
                _check_sizes(item)


def _decoded_object(fields: dict[str, Any]) -> Any:
    # How transformers writes a number that JSON lacks.
    if fields.keys() == {"__float__"}:
        return float(str(fields["__float__"]))
    return {
        key: value
        for key, value in fields.items()
        if isinstance(value, int) or not _IMPLEMENTATION.search(key)
    }


def read_config_file(path: Path) -> dict[str, Any]:
    config = read_json(path, MAX_BYTES, _decoded_object)
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise CheckpointError(
            'it has no "model_type", so it is not the config of a transformers model'
        )
    _check_sizes(config)
    if (weights := config.get(WEIGHTS_KEY)) is not None and not is_inner_path(weights):
        raise CheckpointError(
            f"its {WEIGHTS_KEY} is {quoted(weights)}, but must be a file inside the folder"
        )
    return config


def read_config(source: str) -> dict[str, Any]:
    """`source` is a config's file, its folder, or a name on the hub."""
    try:
        return read_config_file(_locate(source))
    except OSError as error:
        raise CheckpointError(f"it can't be read ({error.strerror})") from error


def named_dtype(fields: dict[str, Any]) -> torch.dtype | None:
    name = fields.get("dtype") or fields.get("torch_dtype")
    return next((dtype for dtype in FLOAT_DTYPES if str(dtype) == f"torch.{name}"), None)


def portable(fields: dict[str, Any]) -> dict[str, Any]:
    """Without the keys that point at the original's other files."""
    return {
        key: portable(value) if _is_config(key, value) else value
        for key, value in fields.items()
        if key not in _POINTERS
    }


def write_config(folder: Path, fields: dict[str, Any]) -> None:
    write_json(folder / FILE_NAME, portable(fields))
