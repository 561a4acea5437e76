"""Makes an FP8 checkpoint of an ordinary one, a file at a time. No model ever holds the weights."""

import fnmatch
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from octavo._checkpoint import config as configs
from octavo._checkpoint import schemes
from octavo._checkpoint.errors import CheckpointError, about
from octavo._checkpoint.formats import Encoder
from octavo._checkpoint.json_file import read_json, write_json
from octavo._checkpoint.names import Names, Place
from octavo._checkpoint.shards import Shards
from octavo._checkpoint.skeleton import build_model
from octavo._checkpoint.source import Source
from octavo._checkpoint.staging import staged
from octavo._checkpoint.writer import ShardWriter, is_weights_file
from octavo._checks import FLOAT_DTYPES
from octavo._convert import freezing
from octavo._convert.frozen import Layout
from octavo._granularity import Granularity

#: What belongs with the weights. Code doesn't, and the model card describes another model.
COMPANIONS = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "*.model", "tokenizer.model.*", "*.tiktoken", "*.spm"),
    *("chat_template.*", "additional_chat_templates/*.jinja", "*processor_config.json"),
    *(configs.GENERATION_FILE, "normalizer.json", "LICENSE*", "NOTICE*", "USE_POLICY*"),
)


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
        self._places = {name: self._names.locate(name) for name in self.shards.entries}
        layers = {
            name: layer for name, layer, obstacle in freezing.candidates(model) if obstacle is None
        }
        for pattern in skipped:
            if not fnmatch.filter(layers, pattern):
                raise CheckpointError(
                    f"--skip '{pattern}' matches no layer, such as {next(iter(layers), '')}"
                )
        # A weight that transformers has to rearrange stays as it is.
        is_plain = {place.key: place.is_plain for place in self._places.values()}
        self._layouts: dict[str, Layout] = {}
        for prefix, layer in layers.items():
            own = {
                f"{prefix}.{name}": each
                for name, each in freezing.layouts_of(layer, granularity).items()
            }
            if all(map(is_plain.get, own)) and not any(
                fnmatch.fnmatchcase(prefix, each) for each in skipped
            ):
                self._layouts |= own
        if not self._layouts:
            raise CheckpointError(f"{self.shards.listing} has no weight that can be quantized")

    def _converted(self, name: str, place: Place, device: torch.device) -> dict[str, Tensor]:
        values = self.shards.read(name)
        if place.key not in self._layouts:
            self.encoder.note_plain(name, place.key, values)
            return {name: values}
        layout, wanted = self._layouts[place.key], list(self._names.state[place.key].shape)
        if place.expert is not None:
            layout, wanted = Layout(layout.granularity), [wanted[1] // layout.parts, wanted[2]]
        if values.dtype not in FLOAT_DTYPES or list(values.shape) != wanted:
            raise self.shards.fault(
                name,
                f"is {values.dtype} of {list(values.shape)}, but the config's model needs "
                f"floats of {wanted}",
            )
        if layout.granularity != "tensor":
            layout = layout._replace(parts=1)
        weight = freezing.quantized_weight(values.to(device), layout)
        with about(self.shards.entries[name].file):
            return self.encoder.encode(
                name, place.key, weight, layout.is_transposed and values.dim() == 3
            )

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

        def is_replaced(name: str) -> bool:
            return is_weights_file(name) or any(fnmatch.fnmatch(name, each) for each in COMPANIONS)

        with staged(folder, overwrite, is_replaced) as partial:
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
