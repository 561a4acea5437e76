"""Puts a model's weights in FP8 for good."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from octavo import _granularity, _plain_experts
from octavo._checks import FLOAT_DTYPES, check_tensor, one_of
from octavo._convert import (
    adapters,
    classes,
    dispatched,
    fusion,
    pretrained,
    selection,
    shortcuts,
    stacks,
)
from octavo._convert.arguments import Model, check_filter, check_model
from octavo._convert.decisions import Filter
from octavo._convert.frozen import Frozen, Layout, frozen_class, input_scale_name, scale_name
from octavo._convert.weight_readers import with_read_weight
from octavo._granularity import Granularity
from octavo._layout import empty_codes
from octavo._quantize import quantize
from octavo._weight import FROZEN_DTYPE, FROZEN_GRANULARITIES, FrozenWeight, frozen_scale_shape


def layouts_of(layer: Any, granularity: Granularity = "row") -> dict[str, Layout]:
    """The layer's weights, by their names."""
    if (base := classes.plain_base(layer)) is not None:
        return {"weight": Layout(granularity, 1, base is not torch.nn.Linear)}
    if isinstance(layer, _plain_experts.GroupedLinear):
        return {"weight": Layout(granularity)}
    up, down = dispatched.weight_names(layer)
    is_transposed = dispatched.is_transposed(layer)
    return {
        up: Layout(granularity, 2 if dispatched.has_halves(layer) else 1, is_transposed),
        down: Layout(granularity, 1, is_transposed),
    }


def empty_weight(like: Tensor, shape: torch.Size, layout: Layout) -> FrozenWeight:
    """`shape` is that of the layer's own parameter."""
    shape = layout.turned(torch.empty(shape, device="meta")).shape
    scale_shape = frozen_scale_shape(shape, layout.granularity, layout.parts)
    scale = like.new_empty(scale_shape, dtype=torch.float32)
    return FrozenWeight(empty_codes(like, shape, FROZEN_DTYPE), scale, *layout[:2])


def quantized_weight(values: Tensor, layout: Layout) -> FrozenWeight:
    values = values.detach()
    if values.dim() == 2:
        cast = quantize(layout.turned(values), layout.granularity)
        return FrozenWeight(cast.data, cast.scale, layout.granularity)
    weight = empty_weight(values, values.shape, layout)
    if not values.is_meta:
        sources = (part for matrix in layout.turned(values) for part in matrix.chunk(layout.parts))
        for source, place in zip(sources, weight.matrices(), strict=True):
            cast = quantize(source, layout.granularity)
            place.data.copy_(cast.data)
            place.scale.copy_(cast.scale)
    return weight


def install(layer: Any, weights: dict[str, FrozenWeight]) -> None:
    """Makes `layer` a frozen one with these weights."""
    for name in weights:
        if parametrize.is_parametrized(layer, name):
            parametrize.remove_parametrizations(layer, name)
    if classes.is_fp8(layer):
        classes.make_plain(layer)
    first = next(iter(weights))
    layer.compute_dtype = getattr(layer, first).dtype
    layer._amax_limit = weights[first].amax_limit
    layer._layouts = {
        name: Layout(weights[name].granularity, weights[name].parts, usual.is_transposed)
        for name, usual in layouts_of(layer).items()
    }
    for name, layout in layer._layouts.items():
        codes, scale, *_, input_scale = weights[name]
        setattr(layer, name, torch.nn.Parameter(layout.turned(codes), requires_grad=False))
        layer.register_buffer(scale_name(name), layout.turned(scale))
        if input_scale is not None:
            layer.register_buffer(input_scale_name(name), input_scale)
    classes.change_class(layer, frozen_class)


def share(layer: torch.nn.Module, holder: Any) -> None:
    """Makes `layer` a frozen one with the very weights of `holder`."""
    install(layer, {name: holder._weight(name) for name in holder._layouts})
    for name in holder._layouts:
        setattr(layer, name, getattr(holder, name))


def _obstacle(layer: torch.nn.Module) -> str | None:
    """What keeps a layer that `convert` takes from being frozen."""
    if classes.is_fp8(layer) and not classes.can_make_plain(layer):
        return "is built on an FP8 layer's class or forward"
    for name in layouts_of(layer):
        if name not in layer._parameters and not parametrize.is_parametrized(layer, name):
            return f"has its {name} computed by a hook"
    return None


def _candidates(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module, str | None]]:
    """The layers that `convert` could take: name, layer, and why it can't be frozen, if so."""
    is_read = with_read_weight(model) | adapters.with_dora(model)
    for name, layer, obstacle in selection.layers(model):
        if obstacle is None:
            reason = "has its weight read by its parent" if layer in is_read else _obstacle(layer)
            yield name, layer, reason


def freezable(model: torch.nn.Module) -> dict[torch.nn.Module, list[str]]:
    """The layers that `freeze` takes, each with all its names."""
    names: dict[torch.nn.Module, list[str]] = {
        layer: [] for _, layer, obstacle in _candidates(model) if obstacle is None
    }
    for name, module in model.named_modules(remove_duplicate=False):
        if module in names:
            names[module].append(name)
    return names


def connect(model: torch.nn.Module, fuse: bool) -> None:
    """Fits the modules around frozen layers to them. Without `fuse`, it undoes all fusions."""
    if not fuse:
        fusion.unfuse(model)
    for group in list(fusion.groups(model)) if fuse else ():
        if all(isinstance(layer, Frozen) for layer in group.layers):
            fusion.fuse(group)
    for module in model.modules():
        if isinstance(module, Frozen) and stacks.is_stack(module):
            stacks.set_fused(module, fuse)
    shortcuts.update(model)
    pretrained.guard_saving(model)


def _checked_granularity(granularity: Granularity) -> Granularity:
    given = tuple(granularity) if isinstance(granularity, list) else granularity
    if not isinstance(given, str | tuple) or given not in FROZEN_GRANULARITIES:
        raise ValueError(
            f"octavo.freeze: granularity is {granularity!r}, but must be "
            f"{one_of(FROZEN_GRANULARITIES)}"
        )
    return _granularity.BY_NAME[_granularity.name_of("freeze", given)]


def _choose(
    model: torch.nn.Module, granularity: Granularity, filter: Filter | None
) -> list[torch.nn.Module]:
    """Raises whatever there is to raise, so that the model is never left half frozen."""
    for name, layer in model.named_modules():
        held = {layout.granularity for layout in getattr(layer, "_layouts", {}).values()}
        if (
            held - {granularity}
            and isinstance(layer, Frozen)
            and (not filter or filter(layer, name))
        ):
            raise ValueError(
                f"octavo.freeze: {name or 'the layer'} is frozen by {held.pop()!r}, and a second "
                "rounding would lose more; freeze the original weights, or filter it out"
            )
    chosen, left = [], []
    for name, layer, obstacle in _candidates(model):
        if filter is not None and not filter(layer, name):
            continue
        if obstacle is not None:
            left.append(f"{name or 'the layer'} {obstacle}")
            continue
        for weight in layouts_of(layer, granularity):
            full_name = f"{name}.{weight}".lstrip(".")
            check_tensor("freeze", full_name, getattr(layer, weight), FLOAT_DTYPES)
        chosen.append(layer)
    if left:
        warnings.warn(f"octavo.freeze left {len(left)} layers as they are: {left[0]}", stacklevel=3)
    elif not chosen and not any(isinstance(layer, Frozen) for layer in model.modules()):
        warnings.warn(
            "octavo.freeze found no layer to freeze; octavo.advise says why", stacklevel=3
        )
    return chosen


def _first_holders(layers: list[torch.nn.Module]) -> list[Any]:
    """For each layer, the first one with the same weight. They go on sharing it."""
    holders: dict[tuple[int, object], torch.nn.Module] = {}
    keys = [(id(each._parameters.get("weight", each)), classes.plain_base(each)) for each in layers]
    return [holders.setdefault(key, layer) for key, layer in zip(keys, layers, strict=True)]


def freeze(
    model: Model,
    granularity: Granularity = "row",
    *,
    filter: Filter | None = None,
    fuse: bool = True,
) -> Model:
    """Keeps the weights of `model`'s linear layers and experts in FP8 alone, and returns it.

    It takes the layers that `convert(force=True)` takes, one at a time. Gradients still flow to
    their inputs and biases, so adapters such as LoRA's can be trained. There is no way back.

    Args:
        model: A module, which may be a bare layer, on any device.
        granularity: What shares a weight's scale: "tensor", "row" or (128, 128).
        filter: Called with a layer and its full name. Only those it accepts are considered.
        fuse: As for `convert`.
    """
    check_model("freeze", model)
    check_filter("freeze", filter)
    granularity = _checked_granularity(granularity)
    chosen = _choose(model, granularity, filter)
    for layer, holder in zip(chosen, _first_holders(chosen), strict=True):
        if holder is layer:
            layouts = layouts_of(layer, granularity).items()
            install(
                layer,
                {name: quantized_weight(getattr(layer, name), each) for name, each in layouts},
            )
        else:
            share(layer, holder)
    connect(model, fuse)
    return model
