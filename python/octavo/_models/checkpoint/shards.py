"""Reads a checkpoint's safetensors files, one tensor at a time."""

import contextlib
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from octavo._models.checkpoint.errors import CheckpointError, about, first_sentence, quoted
from octavo._models.checkpoint.json_file import parse_json, read_json
from octavo._models.checkpoint.source import Source, is_inner_path

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
MAX_INDEX_BYTES = 2**26
_LENGTH_BYTES = 8
_ADAPTER_FILE = "adapter_config.json"
# from_pretrained applies these to the usual weights, or reads them in their place.
_OTHER_WEIGHTS = {
    _ADAPTER_FILE: "an adapter",
    "shard-*-model-*-of-*.safetensors": "a distributed checkpoint",
}
_USUAL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class Entry(NamedTuple):
    file: Path
    dtype: str
    """As safetensors spells it, such as "BF16"."""
    shape: tuple[int, ...]


def _read_index(path: Path) -> dict[str, list[str]]:
    """The tensors of each file."""
    index = read_json(path, MAX_INDEX_BYTES)
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(files, dict) or not files:
        raise CheckpointError('it has no "weight_map" that lists tensors')
    tensors: dict[str, list[str]] = {}
    for name, file in files.items():
        tensors.setdefault(file if isinstance(file, str) else "", []).append(name)
    for file, (name, *_) in tensors.items():
        if not is_inner_path(file):
            raise CheckpointError(
                f"it puts {name} in {quoted(files[name])}, which is no file inside the folder"
            )
    return tensors


def weight_files(folder: Path) -> set[str]:
    """The names of those that a checkpoint in `folder` may have. Some readers take all they see."""
    names = {path.name for path in folder.glob("model*") if _USUAL_FILE.fullmatch(path.name)}
    with contextlib.suppress(CheckpointError):
        listed = _read_index(folder / INDEX_FILE)
        names |= {name for name in listed if name.endswith(".safetensors") and "/" not in name}
    return names


def check_no_other_weights(folder: Path) -> None:
    for pattern, what in _OTHER_WEIGHTS.items():
        for path in folder.glob(pattern):
            raise CheckpointError(
                f"{path} belongs to {what}, with which transformers reads another model than that "
                "of the weights beside it; move it to a folder of its own, or merge the two first"
            )


def _cut_tensor(path: Path) -> str | None:
    """The first tensor that a truncated file cuts off. safetensors doesn't name it."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = parse_json(file.read(min(length, MAX_INDEX_BYTES)))
        room = path.stat().st_size - _LENGTH_BYTES - length
        ends = [(each["data_offsets"][1], name) for name, each in header.items() if "dtype" in each]
        return min((end for end in ends if end[0] > room), default=(0, None))[1]
    except (CheckpointError, OSError, LookupError, TypeError, AttributeError):
        return None


def _open(path: Path, listed: list[str] | None) -> Any:
    from safetensors import SafetensorError, safe_open

    holding = "" if listed is None else f", and should hold {listed[0]}"
    if not os.path.isfile(path):  # noqa: PTH113 (pathlib raises if a name is too long)
        raise CheckpointError(f"{path} is missing{holding}")
    if not os.access(path, os.R_OK):
        raise CheckpointError(f"{path} may not be read by this user{holding}")
    try:
        return safe_open(path, framework="pt")  # type: ignore[no-untyped-call, unused-ignore]
    except (SafetensorError, OSError) as error:
        if (name := _cut_tensor(path)) is not None:
            fault = f"is cut off, from the tensor {name} on"
        else:
            fault = f"is not a whole safetensors file ({first_sentence(error)}){holding}"
        raise CheckpointError(f"{path} {fault}; copy or download it again") from error


class Shards:
    """Opening checks every file's header, so a fault shows before any work is done."""

    def __init__(self, source: Source, named: str | None, extra_files: Sequence[str]) -> None:
        """The config may have `named` the weights' file or index, and its class `extra_files`."""
        check_no_other_weights(source.fetch([_ADAPTER_FILE]))
        choices = map(source.file, filter(None, (named, SINGLE_FILE, INDEX_FILE)))
        if (listing := next(filter(Path.exists, choices), None)) is None:
            raise CheckpointError(
                f"{source.name} has neither {SINGLE_FILE} nor {INDEX_FILE}; pickled weights are "
                "never read, so save the model as safetensors first"
            )
        self.listing = listing
        self.entries: dict[str, Entry] = {}
        if listing.suffix == ".json":
            with about(listing):
                listed = _read_index(listing)
            folder = source.fetch(map(glob.escape, listed))
            for file, names in sorted(listed.items()):
                self._add(folder / file, names)
        else:
            self._add(listing, None)
        for path in filter(Path.exists, map(source.file, extra_files)):
            self._add(path, None)
        self.files: dict[Path, list[str]] = {}
        for name, entry in self.entries.items():
            self.files.setdefault(entry.file, []).append(name)
        self._current: tuple[Path, Any] | None = None

    def _add(self, path: Path, listed: list[str] | None) -> None:
        """As in transformers, all that a file holds counts, and a later file wins."""
        handle = _open(path, listed)
        held = set(handle.keys())
        for name in listed or ():
            if name not in held:
                raise CheckpointError(f"{path} lacks {name}, which {self.listing.name} puts there")
        for name in sorted(held):
            piece = handle.get_slice(name)
            self.entries[name] = Entry(path, piece.get_dtype(), tuple(piece.get_shape()))

    def first_fp8(self) -> str | None:
        return next((name for name, each in self.entries.items() if each.dtype[:3] == "F8_"), None)

    def fault(self, name: str, text: str) -> CheckpointError:
        return CheckpointError(f"{self.entries[name].file}: {name} {text}")

    def check_shape(
        self, name: str, wanted: Sequence[int], found: Sequence[int] | None = None
    ) -> None:
        """`found` is the shape of what was made of the tensor, if that isn't its own."""
        shape = list(self.entries[name].shape if found is None else found)
        if shape != list(wanted):
            raise self.fault(
                name, f"has the shape {shape}, but the config's model needs {list(wanted)}"
            )

    def read(self, name: str) -> Tensor:
        """A view of the file. One file is open at a time, since its pages count as memory."""
        path = self.entries[name].file
        if self._current is None or self._current[0] != path:
            self._current = path, _open(path, [name])
        try:
            tensor: Tensor = self._current[1].get_tensor(name)
        # safetensors passes on whatever PyTorch makes of a dtype that it lacks.
        except Exception as error:
            raise self.fault(name, f"can't be read ({first_sentence(error)})") from error
        return tensor
