"""The files beside a model's weights that belong to the model: its settings, and no code."""

import fnmatch
import glob
import shutil
from pathlib import Path
from typing import Any

from octavo._models.checkpoint import config as configs
from octavo._models.checkpoint.errors import CheckpointError, about, quoted
from octavo._models.checkpoint.json_file import read_json, write_json
from octavo._models.checkpoint.source import Source, is_inner_path
from octavo._models.transformers_version import import_transformers

#: The steps of a sentence-transformers model, each of which may have a folder.
MODULES_FILE = "modules.json"
_FILES = (
    *("*.json", "*.jinja", "vocab.*", "merges.txt", "dict.txt", "bpe.codes", "spk_dict.pt"),
    *("*.model", "tokenizer.model.*", "*.tiktoken", "*.spm", "*.tokenizer"),
    *("LICENSE*", "NOTICE*", "USE_POLICY*"),
)
_FOLDERS = (
    *("additional_chat_templates", "*_tokenizer", "*_processor"),
    *("language_model", "speaker_embeddings"),
)
# These describe the float weights or their training. vLLM would prefer params.json to the config.
_OF_THE_ORIGINAL = (
    *(configs.FILE_NAME, "*.index.json", "params.json", "modelcard.json"),
    *("trainer_state.json", "*_results.json"),
)
_CODE = ("*.py", "*.pyc", "*.so", "*.sh", "*.ipynb")


def _is_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _module_folders(source: Source) -> list[str]:
    path = source.file(MODULES_FILE)
    if not path.exists():
        return []
    with about(path):
        modules = read_json(path, configs.MAX_BYTES)
        if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
            raise CheckpointError("it must be a list of sentence-transformers' modules")
        folders = [each["path"] for each in modules if each.get("path") not in (None, "", ".")]
        for folder in folders:
            if not is_inner_path(folder):
                raise CheckpointError(f"it names {quoted(folder)}, which is not inside the folder")
    return list(map(glob.escape, folders))


def _has_safe_twin(path: Path) -> bool:
    return path.name == "pytorch_model.bin" and path.with_name("model.safetensors").exists()


def find_companions(source: Source) -> dict[str, Path]:
    """By their paths inside the checkpoint's folder. The model card describes another model."""
    folders = (*_FOLDERS, *_module_folders(source))
    root = source.fetch([*_FILES, *(f"{each}/*" for each in folders)])
    paths = {
        path
        for path in root.iterdir()
        if _is_any(path.name, _FILES) and not _is_any(path.name, _OF_THE_ORIGINAL)
    }
    paths |= {path for each in folders for folder in root.glob(each) for path in folder.rglob("*")}
    return {
        path.relative_to(root).as_posix(): path
        for path in sorted(paths)
        if path.is_file() and not _is_any(path.name, (".*", *_CODE)) and not _has_safe_twin(path)
    }


def _without_needless_code(path: Path) -> dict[str, Any] | None:
    """A tokenizer's or a processor's settings, if transformers has all that their `auto_map` names.

    Otherwise the key stays: a reader then asks for the code, and takes no other class for it.
    """
    if not path.name.endswith("_config.json") or b'"auto_map"' not in path.read_bytes():
        return None
    with about(path):
        fields = read_json(path, configs.MAX_BYTES)
    if not isinstance(fields, dict) or not isinstance(fields.get("auto_map"), dict):
        return None
    entries = [
        each if isinstance(each, list) else [each] for each in fields.pop("auto_map").values()
    ]
    classes = {str(name).rpartition(".")[2] for names in entries for name in names if name}
    return fields if classes <= set(dir(import_transformers())) else None


def copy_companions(companions: dict[str, Path], folder: Path) -> None:
    for name, path in companions.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (fields := _without_needless_code(path)) is None:
            shutil.copyfile(path, folder / name)
        else:
            write_json(folder / name, fields)
