"""What becomes of each linear layer, and why. `convert` acts on it and `advise` reports it."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from octavo import _core
from octavo._convert import classes, families, fusion, inputs, selection
from octavo._recipe import RECIPES

Filter = Callable[[torch.nn.Module, str], bool]


class Decision(NamedTuple):
    name: str
    layer: torch.nn.Module
    convert: bool
    reason: str
    prediction: _core.Prediction
    """For the whole group, if the layer is judged in one."""
    group: fusion.Group | None


def _predict_group(group: fusion.Group, recipe: _core.Recipe, tokens: int) -> _core.Prediction:
    in_features, out_features = zip(*map(classes.features, group.layers), strict=True)
    normalized = group.decoder_layer is not None
    if group.part == families.MLP:
        return _core.predict_gated_mlp(recipe, tokens, in_features[0], out_features[0], normalized)
    return _core.predict_projections(
        recipe, tokens, in_features[0], list(out_features), normalized, False
    )


def _predict_alone(
    layer: torch.nn.Module, recipe: _core.Recipe, tokens: int, input_is_kept: bool
) -> _core.Prediction:
    in_features, out_features = classes.features(layer)
    return _core.predict_projections(
        recipe, tokens, in_features, [out_features], False, input_is_kept
    )


def _how_it_gains(group: fusion.Group | None) -> str:
    if group is None:
        return "gains on its own"
    part = "a fused MLP" if group.part == families.MLP else "fused q, k, v"
    return f"gains in {part}" + ("" if group.decoder_layer is None else " with the norm")


def decide(
    model: torch.nn.Module,
    recipe: str,
    *,
    filter: Filter | None,
    tokens: int,
    fuse: bool,
    force: bool,
) -> list[Decision]:
    """One decision for each linear layer, in the model's order. The model is not changed."""
    layers = list(selection.linear_layers(model))
    obstacles = {}
    for name, layer, obstacle in layers:
        if obstacle is not None:
            obstacles[layer] = obstacle
        elif filter is not None and not filter(layer, name):
            obstacles[layer] = "turned down by the filter"
    group_of = {
        layer: group
        for group in (fusion.groups(model) if fuse else ())
        if obstacles.keys().isdisjoint(group.layers)
        for layer in group.layers
    }
    kept = inputs.with_kept_input(model)

    decisions = []
    for name, layer, _ in layers:
        group = group_of.get(layer)
        if group is None:
            prediction = _predict_alone(layer, RECIPES[recipe], tokens, layer in kept)
        else:
            prediction = _predict_group(group, RECIPES[recipe], tokens)
        if layer in obstacles:
            convert, reason = False, obstacles[layer]
        elif prediction.gains:
            convert, reason = True, _how_it_gains(group)
        elif force or classes.is_fp8(layer):
            convert, reason = True, "forced" if force else "in FP8 already"
        else:
            # A predicted gain may be within the model's error, or a loss on a slower host.
            aim = "for a sure gain" if prediction.speedup > 1 else "to gain"
            convert, reason = False, f"too small {aim} at tokens={tokens}, unless force=True"
        decisions.append(Decision(name, layer, convert, reason, prediction, group))
    return decisions
