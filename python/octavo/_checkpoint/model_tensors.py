"""Turns a model in memory into the tensors of an FP8 checkpoint."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._checkpoint.errors import CheckpointError
from octavo._checkpoint.formats import Encoder
from octavo._checkpoint.names import Names, Place
from octavo._checks import is_wrapper
from octavo._convert import freezing
from octavo._convert.frozen import Frozen, Layout
from octavo._granularity import Granularity
from octavo._weight import FrozenWeight


class _Fp8Weight(NamedTuple):
    layout: Layout
    frozen: FrozenWeight | None = None
    """None for one that is still to be quantized."""


def _frozen_layers(model: torch.nn.Module) -> dict[str, Frozen]:
    modules = model.named_modules(remove_duplicate=False)
    return {prefix: module for prefix, module in modules if isinstance(module, Frozen)}


def _fp8_weights(model: torch.nn.Module, granularity: Granularity) -> dict[str, _Fp8Weight]:
    """By their keys: the frozen ones or, if there are none, those that `freeze` would take."""
    return {
        f"{prefix}.{name}": _Fp8Weight(layout, layer._weight(name))
        for prefix, layer in _frozen_layers(model).items()
        for name, layout in layer._layouts.items()
    } or {
        f"{prefix}.{name}": _Fp8Weight(layout)
        for layer, prefixes in freezing.freezable(model).items()
        for prefix in prefixes
        for name, layout in freezing.layouts_of(layer, granularity).items()
    }


def _check_state(model: torch.nn.Module, state: dict[str, Tensor]) -> None:
    for key, tensor in state.items():
        if not isinstance(tensor, Tensor) or tensor.is_meta or is_wrapper(type(tensor)):
            raise CheckpointError(
                f"{key} is sharded, offloaded or no tensor; gather the model first"
            )
        prefix, is_parametrized, _ = key.partition(".parametrizations.")
        # The weight norm of a convolution is part of many models of sound.
        if is_parametrized and not isinstance(
            model.get_submodule(prefix), torch.nn.modules.conv._ConvNd
        ):
            raise CheckpointError(f"{key} belongs to a parametrization; remove that first")


def _own_keys(model: Any, state: dict[str, Tensor]) -> list[str]:
    """Without frozen layers' scales, and without the weights that a reader ties again."""
    tied = getattr(model, "all_tied_weights_keys", None) or {}
    skipped = {key for key, source in tied.items() if state.get(key) is state.get(source)}
    for prefix, layer in _frozen_layers(model).items():
        skipped |= {f"{prefix}.{name}" for name in layer._scale_names()}
    return [key for key in state if key not in skipped]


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
    return FrozenWeight(
        part.codes[place.expert],
        scale.squeeze() if weight.granularity == "tensor" else scale,
        weight.granularity,
        input_scale=None if part.input_scale is None else part.input_scale[place.expert],
    )


def model_tensors(
    model: torch.nn.Module, encoder: Encoder, granularity: Granularity
) -> Iterator[dict[str, Tensor]]:
    """One tensor at a time, or one weight with its scales."""
    names = Names(model)
    _check_state(model, names.state)
    weights = _fp8_weights(model, granularity)
    for key, (_, frozen) in weights.items():
        # Before any is written, which takes minutes.
        if frozen is not None:
            encoder.check(key, frozen)
    for key, pieces in names.to_write(_own_keys(model, names.state)).items():
        values, parts = names.state[key], 1 + max(place.part for _, place in pieces)
        if key in weights:
            layout, frozen = weights[key]
            weight = frozen or freezing.quantized_weight(values, layout)
            for name, place in pieces:
                yield encoder.encode(name, key, _piece(weight, place, parts), layout.is_transposed)
            continue
        for name, place in pieces:
            is_whole = place.expert is None
            tensor = values if is_whole else values[place.expert].chunk(parts)[place.part]
            encoder.note_plain(name, key, tensor)
            yield {name: tensor}
