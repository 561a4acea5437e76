"""Makes an FP8 checkpoint of an ordinary one, a file at a time. No model ever holds the weights."""

import fnmatch
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from octavo._checkpoint import config as configs
from octavo._checkpoint import schemes
from octavo._checkpoint.errors import CheckpointError, about
from octavo._checkpoint.formats import Encoder
from octavo._checkpoint.json_file import read_json, write_json
from octavo._checkpoint.names import Names, Place
from octavo._checkpoint.shards import Shards, weight_files
from octavo._checkpoint.skeleton import build_model
from octavo._checkpoint.source import Source
from octavo._checkpoint.staging import staged
from octavo._checkpoint.writer import ShardWriter
from octavo._checks import FLOAT_DTYPES, one_of
from octavo._convert import freezing
from octavo._convert.frozen import Layout
from octavo._granularity import Granularity

_SETTINGS = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "*vocab*.json", "merges.txt", "bpe.codes"),
    *("*.model", "tokenizer.model.*", "*.tiktoken", "*.spm"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "*processor_config.json"),
    *(configs.GENERATION_FILE, "normalizer.json"),
)
#: What belongs with the weights. Code doesn't, and the model card describes another model.
COMPANIONS = (*_SETTINGS, "LICENSE*", "NOTICE*", "USE_POLICY*")


def _replaced(folder: Path) -> set[str]:
    """An old checkpoint's files, which a reader would mix with the new one's."""
    patterns = _SETTINGS if (folder / configs.FILE_NAME).exists() else ()
    settings = (path for each in patterns for path in folder.glob(each) if path.parent == folder)
    return weight_files(folder) | {path.name for path in settings}


def _chosen(
    model: torch.nn.Module,
    places: Iterable[Place],
    granularity: Granularity,
    skipped: Sequence[str],
) -> dict[str, Layout]:
    """The weights to quantize, by their keys. One that transformers rearranges stays as it is."""
    layers = freezing.freezable(model)
    every_name = [name for names in layers.values() for name in names]
    for pattern in skipped:
        if every_name and not fnmatch.filter(every_name, pattern):
            raise CheckpointError(f"--skip '{pattern}' matches no layer, such as {every_name[0]}")
    plain_keys = {place.key for place in places if place.is_plain}
    chosen: dict[str, Layout] = {}
    for layer, names in layers.items():
        if any(fnmatch.filter(names, pattern) for pattern in skipped):
            continue
        layouts = freezing.layouts_of(layer, granularity)
        for prefix in names:
            own = {f"{prefix}.{name}": layout for name, layout in layouts.items()}
            if own.keys() <= plain_keys:
                chosen |= own
    return chosen


class Conversion:
    """Reads and checks all that it can when it is made, so that a fault shows at once."""

    def __init__(
        self, source: Source, format: str, granularity: Granularity, skipped: Sequence[str]
    ) -> None:
        self._source = source
        path = source.fetch([configs.FILE_NAME]) / configs.FILE_NAME
        with about(path):
            fields = configs.read_config_file(path)
            if schemes.take_settings(fields) is not None:
                raise CheckpointError("the model is quantized already; give the original")
            self._fields = read_json(path, configs.MOST_BYTES)
            model = build_model(fields)
        self.shards = Shards(source)
        self._names = Names(model)
        self.encoder = Encoder(model, format)
        self._places = {
            name: self._names.locate(name, entry.shape)
            for name, entry in self.shards.entries.items()
        }
        self._layouts = _chosen(model, self._places.values(), granularity, skipped)
        if not self._layouts:
            raise CheckpointError(
                f"{self.shards.listing} has no weight that can be quantized; `octavo advise` says "
                "why"
            )

    def _converted(self, name: str, place: Place, device: torch.device) -> dict[str, Tensor]:
        values = self.shards.read(name)
        if place.key not in self._layouts:
            self.encoder.note_plain(name, place.key, values)
            return {name: values}
        layout, shape = self._layouts[place.key], self._names.state[place.key].shape
        if place.expert is None:
            self.shards.check_shape(name, place.stored_shape(shape))
            # Only one scale for a whole tensor differs between parts that are stored together.
            parts = layout.parts if layout.granularity == "tensor" else 1
            layout = Layout(layout.granularity, parts, layout.is_transposed != place.is_turned)
        else:
            self.shards.check_shape(name, [shape[1] // layout.parts, shape[2]])
            layout = Layout(layout.granularity)
        if values.dtype not in FLOAT_DTYPES:
            raise self.shards.fault(name, f"is {values.dtype}, but must be {one_of(FLOAT_DTYPES)}")
        weight = freezing.quantized_weight(values.to(device), layout)
        with about(self.shards.entries[name].file):
            return self.encoder.encode(name, place.key, weight, layout.is_transposed)

    def _copy_companions(self, partial: Path) -> None:
        folder = self._source.fetch(COMPANIONS)
        for path in sorted({path for pattern in COMPANIONS for path in folder.glob(pattern)}):
            if path.is_file():
                copy = partial / path.relative_to(folder)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)

    def write(
        self, folder: Path, overwrite: bool, device: torch.device, advance: Callable[[str], None]
    ) -> None:
        """`advance` is called with the name of each tensor that is done."""
        with staged(folder, overwrite, _replaced(folder)) as partial:
            self._copy_companions(partial)
            writer = ShardWriter(partial)
            for names in self.shards.files.values():
                for name in names:
                    writer.add(self._converted(name, self._places[name], device))
                    advance(name)
                writer.end_shard()
            writer.finish()
            write_json(
                partial / configs.FILE_NAME, self._fields | {schemes.KEY: self.encoder.settings()}
            )
