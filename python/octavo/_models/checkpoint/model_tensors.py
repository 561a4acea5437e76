"""Turns a model in memory into the tensors of an FP8 checkpoint."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from octavo._bridge.checks import is_wrapper
from octavo._bridge.torch_internals import is_convolution
from octavo._layers.weight import BLOCK, FrozenWeight
from octavo._models.checkpoint.errors import CheckpointError
from octavo._models.checkpoint.formats import Encoder
from octavo._models.checkpoint.names import Found, Names, Place
from octavo._models.checkpoint.schemes import Kind
from octavo._models.convert import freezing
from octavo._models.convert.frozen import Frozen, Layout
from octavo._ops.granularities import Granularity


class _Fp8Weight(NamedTuple):
    layout: Layout
    frozen: FrozenWeight | None = None
    """None for one that is still to be quantized."""

    @property
    def kind(self) -> Kind:
        granularity, recipe = self.layout.granularity, self.layout.recipe
        is_static = self.frozen is not None and self.frozen.input_scale is not None
        return Kind(granularity, is_static, granularity == "tensor" and recipe == "tensorwise")


def _frozen_layers(names: Names) -> dict[str, Frozen]:
    return {prefix: each for prefix, each in names.modules.items() if isinstance(each, Frozen)}


def _fp8_weights(names: Names, granularity: Granularity | None) -> dict[str, _Fp8Weight]:
    """By their keys: the frozen ones, and those that `freeze` would take."""
    weights = {
        f"{prefix}.{name}": _Fp8Weight(layout, layer._weight(name))
        for prefix, layer in _frozen_layers(names).items()
        for name, layout in layer._layouts.items()
    } | {
        f"{prefix}.{name}": _Fp8Weight(layout)
        for layer, prefixes in freezing.to_quantize(names.model, granularity).items()
        for prefix in prefixes
        for name, layout in freezing.layouts_of(layer, granularity).items()
    }
    if not weights:
        raise CheckpointError("the model has no layer to quantize; `octavo advise` says why")
    for key, (_, frozen) in weights.items():
        if frozen is not None and frozen.amax_limit is not None:
            raise CheckpointError(
                f"{key} has FBGEMM's bound of {frozen.amax_limit:g} on its input, but neither "
                "format holds one, so readers would compute other numbers; to save the model "
                "without the bound, call octavo.unfreeze on it first"
            )
    return weights


def _check_state(model: torch.nn.Module, state: dict[str, Tensor]) -> None:
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or is_wrapper(type(tensor)):
            raise CheckpointError(
                f"{key} is sharded, offloaded or no tensor; gather the model first"
            )
        prefix, is_parametrized, _ = key.partition(".parametrizations.")
        # The weight norm of a convolution is part of many audio models.
        if is_parametrized and not is_convolution(model.get_submodule(prefix)):
            raise CheckpointError(f"{key} belongs to a parametrization; remove that first")


def _own_keys(names: Names) -> list[str]:
    """Without frozen layers' scales, and without the weights that a reader ties again."""
    skipped = set(names.tied_keys())
    for prefix, layer in _frozen_layers(names).items():
        skipped |= {f"{prefix}.{name}" for name in layer._scale_names()}
    return [key for key in names.state if key not in skipped]


def _piece(weight: FrozenWeight, place: Place, parts: int) -> FrozenWeight:
    """All of the weight, or the one matrix of a stack that belongs in `place`."""
    if place.expert is None:
        return weight
    if parts != weight.parts and (
        weight.input_scale is not None or not weight.has_scales_for(parts)
    ):
        raise CheckpointError(
            f"{place.key} is scaled as a whole, but this model's checkpoints split it"
        )
    part = weight.split(parts)[place.part]
    scale = part.scale[place.expert]
    return part._replace(
        codes=part.codes[place.expert],
        scale=scale.squeeze() if weight.granularity == "tensor" else scale,
        input_scale=None if part.input_scale is None else part.input_scale[place.expert],
    )


class ModelTensors:
    """Checks all that it can when it is made, so that a fault shows before anything is written."""

    def __init__(self, model: torch.nn.Module, format: str) -> None:
        self._names = Names(model)
        _check_state(model, self._names.state)
        self._weights = _fp8_weights(self._names, BLOCK if format == "fp8" else None)
        self._stored = self._names.to_write(_own_keys(self._names))
        candidates = {key: weight.kind for key, weight in self._weights.items()}
        self.encoder = Encoder(self._names, self._stored, format, candidates)

    def _values(self, key: str) -> Tensor:
        """In float, as the model multiplies by them."""
        tensor, (prefix, _, name) = self._names.state[key], key.rpartition(".")
        layer = self._names.modules.get(prefix)
        if isinstance(layer, Frozen) and name in layer._layouts:
            return layer._values(name)
        if layer is not None and layer._parameters.get(name) is tensor:
            return freezing.trained_values(layer, name)
        return tensor

    def _one_by_one(self, key: str, pieces: list[Found]) -> Iterator[dict[str, Tensor]]:
        parts = 1 + max(place.part for _, place in pieces)
        if key in self.encoder.chosen:
            layout, frozen = self._weights[key]
            weight = frozen or freezing.quantized_weight(self._names.state[key], layout)
            for name, place in pieces:
                yield self.encoder.encode(name, key, _piece(weight, place, parts))
            return
        values = self._values(key)
        for found in pieces:
            expert, part = found.place.expert, found.place.part
            tensor = values if expert is None else values[expert].chunk(parts)[part]
            yield self.encoder.encode_plain(found, tensor)

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        """One tensor at a time, or one weight with its scales."""
        rearranged = defaultdict(list)
        for key, pieces in self._stored.items():
            if pieces and all(place.is_plain and not place.is_transposed for _, place in pieces):
                yield from self._one_by_one(key, pieces)
            else:
                # A stored tensor may be made of several of the model's, but of one block only.
                block = re.match(r".*?\.\d+\.|", key)
                rearranged[block and block[0]].append(key)
        for keys in rearranged.values():
            published = self._names.published({key: self._values(key) for key in keys})
            for name, tensor in published.items():
                found = Found(name, self._names.locate(name, tensor.shape))
                yield self.encoder.encode_plain(found, tensor)
