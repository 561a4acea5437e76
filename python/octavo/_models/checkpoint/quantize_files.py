"""Makes an FP8 checkpoint of an ordinary one, a file at a time. No model ever holds the weights."""

import fnmatch
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from octavo._bridge.checks import FLOAT_DTYPES, one_of
from octavo._models.checkpoint import config as configs
from octavo._models.checkpoint import schemes
from octavo._models.checkpoint.destination import staged_conversion
from octavo._models.checkpoint.errors import CheckpointError, about
from octavo._models.checkpoint.formats import Encoder
from octavo._models.checkpoint.names import Found, Names, Place
from octavo._models.checkpoint.original import Original
from octavo._models.checkpoint.placement import Placement
from octavo._models.checkpoint.source import Source
from octavo._models.checkpoint.writer import ShardWriter
from octavo._models.convert import freezing
from octavo._models.convert.frozen import Layout
from octavo._ops.granularities import Granularity


def _layouts(
    model: torch.nn.Module, granularity: Granularity, skipped: Sequence[str]
) -> dict[str, Layout]:
    """The weights that `freeze` would take and no pattern names, by their keys."""
    layers = freezing.freezable(model)
    every_name = [name for names in layers.values() for name in names]
    for pattern in skipped:
        if every_name and not fnmatch.filter(every_name, pattern):
            raise CheckpointError(f"--skip '{pattern}' matches no layer, such as {every_name[0]}")
    return {
        f"{prefix}.{name}": layout
        for layer, prefixes in layers.items()
        if not any(fnmatch.filter(prefixes, pattern) for pattern in skipped)
        for prefix in prefixes
        for name, layout in freezing.layouts_of(layer, granularity).items()
    }


class Conversion:
    """Reads and checks all that it can when it is made, so that a fault shows at once."""

    def __init__(
        self, source: Source, format: str, granularity: Granularity, skipped: Sequence[str]
    ) -> None:
        self._original = Original(source)
        model, self.shards = self._original.model, self._original.shards
        self._names = Names(model)
        self._places = {
            name: self._names.locate(name, entry.shape)
            for name, entry in self.shards.entries.items()
        }
        # These raise if a tensor of the model is missing or has another shape.
        placement = Placement(self._names, self.shards, self._places)
        for pieces in placement.groups.values():
            placement.outlined(pieces)
        self._layouts = _layouts(model, granularity, skipped)
        if not self._layouts:
            raise CheckpointError(
                f"{self.shards.listing} has no weight that can be quantized; `octavo advise` says "
                "why"
            )
        stored = defaultdict(list)
        for name, place in self._places.items():
            stored[place.key].append(Found(name, place))
        candidates = dict.fromkeys(self._layouts, schemes.Kind(granularity, False))
        self._encoder = Encoder(self._names, stored, format, candidates)
        #: Which weights stay in float, and why.
        self.notes = self._encoder.notes

    def _converted(self, name: str, place: Place, device: torch.device) -> dict[str, Tensor]:
        values = self.shards.read(name)
        if place.key not in self._encoder.chosen:
            return self._encoder.encode_plain(Found(name, place), values)
        layout, shape = self._layouts[place.key], self._names.state[place.key].shape
        self.shards.check_shape(name, [shape[-2] // layout.parts, shape[-1]])
        if values.dtype not in FLOAT_DTYPES:
            raise self.shards.fault(name, f"is {values.dtype}, but must be {one_of(FLOAT_DTYPES)}")
        weight = freezing.quantized_weight(values.to(device), Layout(layout.granularity))
        with about(self.shards.entries[name].file):
            return self._encoder.encode(name, place.key, weight)

    def write(
        self, folder: Path, overwrite: bool, device: torch.device, advance: Callable[[str], None]
    ) -> None:
        """`advance` is called with the name of each tensor that is done."""
        with staged_conversion(self._original, folder, overwrite) as partial:
            writer = ShardWriter(partial)
            for names in self.shards.files.values():
                for name in names:
                    writer.add(self._converted(name, self._places[name], device))
                    advance(name)
                writer.end_shard()
            writer.finish()
            configs.write_config(
                partial, self._original.fields | {schemes.KEY: self._encoder.settings()}
            )
