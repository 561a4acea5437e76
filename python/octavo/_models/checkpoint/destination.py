"""Decides what a new checkpoint replaces in its folder, and refuses to lose or mix models."""

import filecmp
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from octavo._models.checkpoint import config as configs
from octavo._models.checkpoint import schemes
from octavo._models.checkpoint.companions import MODULES_FILE, copy_companions, find_companions
from octavo._models.checkpoint.errors import CheckpointError
from octavo._models.checkpoint.json_file import read_json, write_json
from octavo._models.checkpoint.original import Original
from octavo._models.checkpoint.shards import (
    INDEX_FILE,
    SINGLE_FILE,
    check_no_other_weights,
    weight_files,
)
from octavo._models.checkpoint.source import Source, is_hub_name
from octavo._models.checkpoint.staging import staged

# Readers take each of these whenever it is there.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tekken.json", "chat_template.jinja", "chat_template.json"),
)
_MODEL_SETTINGS = (
    *(configs.GENERATION_FILE, MODULES_FILE),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for all names of a file, through links of either kind."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _shared_file(sources: Iterable[Path], folder: Path, replaced: Collection[str]) -> Path | None:
    """One of `sources` that is also among the files to be replaced."""
    targets = {_identity(folder / name) for name in replaced} - {None}
    return next((path for path in sources if _identity(path) in targets), None)


def _index_beside_strangers(partial: Path, folder: Path, replaced: Collection[str]) -> None:
    """Without an index, vLLM reads every safetensors file in a folder as the model's."""
    from safetensors import safe_open

    strangers = [path for path in folder.glob("*.safetensors") if path.name not in replaced]
    if strangers and not (partial / INDEX_FILE).exists():
        names = safe_open(partial / SINGLE_FILE, framework="pt").keys()  # type: ignore[no-untyped-call, unused-ignore]
        index = {"metadata": {}, "weight_map": dict.fromkeys(names, SINGLE_FILE)}
        write_json(partial / INDEX_FILE, index)


@contextmanager
def _staged_checkpoint(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Old weights are removed. Other old files stay, unless a new one has their name."""
    check_no_other_weights(folder)
    replaced = weight_files(folder)
    with staged(folder, overwrite, replaced) as partial:
        yield partial
        _index_beside_strangers(partial, folder, replaced)


def _float_weights_of(model: Any) -> list[Path]:
    """The files that `from_pretrained` read the model from, if they hold an unquantized one."""
    from huggingface_hub import try_to_load_from_cache

    name = str(model.name_or_path)
    with suppress(CheckpointError, OSError, ValueError):
        cached = try_to_load_from_cache(name, configs.FILE_NAME) if is_hub_name(name) else None
        home = Path(cached).parent if isinstance(cached, str) else Path(name)
        fields = configs.read_config_file(home / configs.FILE_NAME)
        if name and schemes.find_settings(Source(home), fields)[1] is None:
            return [home / each for each in sorted(weight_files(home))]
    return []


def staged_save(model: Any, folder: Path, overwrite: bool) -> AbstractContextManager[Path]:
    """An empty folder that becomes `folder` at the end."""
    if path := _shared_file(_float_weights_of(model), folder, weight_files(folder)):
        raise CheckpointError(
            f"the model was read from {path}, which the checkpoint in {folder} would replace, and "
            "the original would be lost; name another folder"
        )
    return _staged_checkpoint(folder, overwrite)


def _holds_another_model(folder: Path, original: Original) -> bool:
    try:
        fields = read_json(folder / configs.FILE_NAME, configs.MAX_BYTES)
    except CheckpointError:
        return False
    if not isinstance(fields, dict):
        return False
    schemes.take_settings(fields)
    return configs.portable(fields) != configs.portable(original.fields)


def _check_no_stale_settings(folder: Path, partial: Path, original: Original) -> None:
    """Another model's settings can be neither removed, as they are the user's, nor left."""
    brought = [name for name in _TOKENIZER_FILES if (partial / name).exists()]
    is_same_tokenizer = filecmp.cmpfiles(folder, partial, brought, shallow=False)[0] == brought
    names = (
        *(() if is_same_tokenizer else _TOKENIZER_FILES),
        *(_MODEL_SETTINGS if _holds_another_model(folder, original) else ()),
        *(f"{path.parent.name}/{SINGLE_FILE}" for path in partial.glob("*/pytorch_model.bin")),
    )
    stale = [name for name in names if (folder / name).is_file() and not (partial / name).exists()]
    if stale:
        raise CheckpointError(
            f"{folder} has another model's {', '.join(stale)}, which readers would take for the "
            "new one's; move that away, or name another folder"
        )


@contextmanager
def staged_conversion(original: Original, folder: Path, overwrite: bool) -> Iterator[Path]:
    """A folder with the original's settings files, which becomes `folder` at the end."""
    companions = find_companions(original.source)
    weights = [original.shards.listing, *original.shards.files]
    sources = [*weights, original.source.file(configs.FILE_NAME), *companions.values()]
    # A settings file may be replaced by its own copy.
    changed = {
        name for name, path in companions.items() if _identity(path) != _identity(folder / name)
    }
    replaced = {*weight_files(folder), configs.FILE_NAME, *changed}
    if path := _shared_file(sources, folder, replaced):
        raise CheckpointError(
            f"writing to {folder} would replace MODEL's own {path}, and the original would be "
            "lost; name another folder"
        )
    with _staged_checkpoint(folder, overwrite) as partial:
        copy_companions(companions, partial)
        _check_no_stale_settings(folder, partial, original)
        yield partial
