"""Finds and reads a transformers config, and refuses one that would take too long to build."""

import re
from pathlib import Path
from typing import Any

from octavo._checkpoint.errors import CheckpointError
from octavo._checkpoint.json_file import read_json
from octavo._checkpoint.source import hub_error, is_hub_name

MOST_BYTES = 2**22
MOST_LAYERS = 1024
MOST_COUNT = 2**17
MOST_SIZE = 2**24

FILE_NAME = "config.json"
GENERATION_FILE = "generation_config.json"
# The first pattern that ends a key gives its limit. transformers loops over counts in Python.
_LIMITS = {
    re.compile(r"(layers?|depths?|num_blocks)$"): MOST_LAYERS,
    re.compile(r"(labels|experts|heads?)$"): MOST_COUNT,
    re.compile(
        r"((hidden|intermediate|vocab)_size|dim|d_model|embd|embeddings|positions)$"
    ): MOST_SIZE,
}
_POSITIVE = ("num_hidden_layers", "n_layer", "hidden_size", "n_embd", "num_attention_heads")
# These change no shape, and may name a kernel on the hub, which transformers would fetch and run.
_IMPLEMENTATION = re.compile(r"(attn|experts)_implementation")


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, FILE_NAME))
    # The hub's client passes on the errors of whichever HTTP library it uses.
    except Exception as error:
        raise hub_error(error, FILE_NAME) from error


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
    return _download(source)


def _check_number(key: str, number: float) -> None:
    most = next((most for pattern, most in _LIMITS.items() if pattern.search(key)), None)
    if most is not None and number > most:
        raise CheckpointError(f"{key} is {number}, but must be at most {most}")
    if key in _POSITIVE and number < 1:
        raise CheckpointError(f"{key} is {number}, but must be at least 1")


def _checked_object(fields: dict[str, Any]) -> Any:
    # How transformers writes a number that JSON lacks.
    if fields.keys() == {"__float__"}:
        return float(str(fields["__float__"]))
    for key, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, int | float):
                _check_number(key, item)
    return {key: value for key, value in fields.items() if not _IMPLEMENTATION.search(key)}


def read_config_file(path: Path) -> dict[str, Any]:
    config = read_json(path, MOST_BYTES, _checked_object)
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise CheckpointError(
            'it has no "model_type", so it is not the config of a transformers model'
        )
    return config


def read_config(source: str) -> dict[str, Any]:
    """`source` is a config's file, its folder, or a name on the hub."""
    try:
        return read_config_file(_locate(source))
    except OSError as error:
        raise CheckpointError(f"it can't be read ({error.strerror})") from error
