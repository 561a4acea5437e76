"""Finds and reads a transformers config, and refuses one that would take too long to build."""

import json
import re
from pathlib import Path
from typing import Any

MOST_BYTES = 2**22
MOST_LAYERS = 1024
MOST_COUNT = 2**17
MOST_SIZE = 2**24

_FILE_NAME = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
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


class ConfigError(Exception):
    """No model can be built from what the user named. The message is one line, and says why."""


def first_sentence(error: Exception) -> str:
    """Libraries add advice that is for their own callers."""
    text = " ".join(str(error).split())
    return re.split(r"(?<=[a-z])\. ", text, maxsplit=1)[0][:300] or type(error).__name__


def _download(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, _FILE_NAME))
    except errors.LocalEntryNotFoundError as error:
        raise ConfigError("it is no file or folder here, and the hub can't be reached") from error
    # The hub's client passes on the errors of whichever HTTP library it uses.
    except Exception as error:
        raise ConfigError(
            f"it is no file or folder here, and the hub gave no {_FILE_NAME} for it "
            f"({first_sentence(error)}); a private or gated model needs `hf auth login`"
        ) from error


def _locate(source: str) -> Path:
    path = Path(source)
    if path.is_dir():
        if not (path / _FILE_NAME).is_file():
            raise ConfigError(f"the folder has no {_FILE_NAME}")
        return path / _FILE_NAME
    if path.is_file():
        return path
    if path.exists():
        raise ConfigError("it is a device or a pipe, but must be a file or a folder")
    if path.suffix.lower() == ".json" or not _HUB_NAME.fullmatch(source):
        raise ConfigError("there is no such file or folder")
    return _download(source)


def _check_number(key: str, number: float) -> None:
    most = next((most for pattern, most in _LIMITS.items() if pattern.search(key)), None)
    if most is not None and number > most:
        raise ConfigError(f"{key} is {number}, but must be at most {most}")
    if key in _POSITIVE and number < 1:
        raise ConfigError(f"{key} is {number}, but must be at least 1")


def _checked_object(fields: dict[str, Any]) -> Any:
    # How transformers writes a number that JSON lacks.
    if fields.keys() == {"__float__"}:
        return float(str(fields["__float__"]))
    for key, value in fields.items():
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, int | float):
                _check_number(key, item)
    return {key: value for key, value in fields.items() if not _IMPLEMENTATION.search(key)}


def read_config(source: str) -> dict[str, Any]:
    """`source` is a config's file, its folder, or a name on the hub."""
    try:
        with _locate(source).open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"it can't be read ({error.strerror})") from error
    if len(content) > MOST_BYTES:
        raise ConfigError(f"it is larger than {MOST_BYTES // 2**20} MiB, which no config is")
    try:
        config = json.loads(content, object_hook=_checked_object)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not valid JSON ({first_sentence(error)})") from error
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise ConfigError('it has no "model_type", so it is not the config of a transformers model')
    return config
