"""Switches a model's layers to FP8 and back, in place."""

import operator
import warnings
from collections import Counter
from collections.abc import Callable
from typing import SupportsIndex, TypeVar

import torch

from octavo import _core
from octavo._convert import classes, selection, shortcuts
from octavo._recipe import RECIPES, check_recipe

Model = TypeVar("Model", bound=torch.nn.Module)

# A smaller predicted gain is within the cost model's error, and could be a loss.
_LEAST_SPEEDUP = 1.05
_MOST_TOKENS = 2**31 - 1024


def _check_model(operation: str, model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        kind = type(model).__name__
        raise TypeError(f"octavo.{operation}: model is a {kind}, but must be a torch.nn.Module")


def _check_filter(filter: object) -> None:
    if filter is not None and not callable(filter):
        kind = type(filter).__name__
        raise TypeError(f"octavo.convert: filter is a {kind}, but must be a function(module, name)")


def _token_count(tokens: object) -> int:
    if not isinstance(tokens, SupportsIndex) or isinstance(tokens, bool):
        raise TypeError(f"octavo.convert: tokens is {tokens!r}, but must be an integer")
    count = operator.index(tokens)
    if not 1 <= count <= _MOST_TOKENS:
        raise ValueError(f"octavo.convert: tokens is {count}, but must be 1 to {_MOST_TOKENS}")
    return count


def _gains(layer: torch.nn.Module, recipe: str, tokens: int) -> bool:
    speedup = _core.predict_linear_speedup(RECIPES[recipe], tokens, *classes.features(layer))
    return speedup >= _LEAST_SPEEDUP


def convert(
    model: Model,
    recipe: str = "rowwise",
    *,
    filter: Callable[[torch.nn.Module, str], bool] | None = None,
    tokens: SupportsIndex = 8192,
    fuse: bool = True,
    force: bool = False,
) -> Model:
    """Makes the linear layers of `model` that would gain run in FP8, and returns the model.

    Modules and parameters stay the same objects, so hooks, tied weights, an optimizer made earlier
    and the `state_dict` are untouched. Layers that already run in FP8 switch to `recipe`.

    Args:
        model: A module, which may be a bare layer, on any device.
        recipe: "rowwise" or "tensorwise".
        filter: Called with a layer and its full name. Only those it accepts are considered.
        tokens: The rows that a layer gets in one call, for the cost model.
        fuse: Allows a layer to be fused with the operations around it. No model has fusions yet.
        force: Converts layers even where the cost model predicts no gain.
    """
    _check_model("convert", model)
    check_recipe("convert", recipe)
    _check_filter(filter)
    tokens = _token_count(tokens)

    chosen = []
    reasons: Counter[str] = Counter()
    for name, layer, obstacle in selection.linear_layers(model):
        if obstacle is not None:
            reasons[obstacle] += 1
        elif filter is not None and not filter(layer, name):
            reasons["turned down by the filter"] += 1
        elif force or classes.is_fp8(layer) or _gains(layer, recipe, tokens):
            chosen.append(layer)
        else:
            reasons[f"too small to gain at tokens={tokens}, unless force=True"] += 1

    # Only now, so that a filter that raises leaves the model as it was.
    for layer in chosen:
        classes.make_fp8(layer, recipe)
    shortcuts.update(model)
    if not chosen:
        why = "; ".join(f"{count} {reason}" for reason, count in reasons.items())
        why = f"Of its linear layers: {why}." if why else "It has no linear layers."
        warnings.warn(f"octavo.convert left the model as it is. {why}", stacklevel=2)
    return model


def revert(model: Model) -> Model:
    """Gives every FP8 layer of `model` its original class back, and returns the model."""
    _check_model("revert", model)
    layers = [(name, layer) for name, layer in model.named_modules() if classes.is_fp8(layer)]
    for name, layer in layers:
        if not classes.can_make_plain(layer):
            raise ValueError(
                f"octavo.revert: {name or 'the layer'} is a {type(layer).__name__} that is built "
                "on an FP8 layer's class or forward; undo what wrapped it first"
            )
    for _, layer in layers:
        classes.make_plain(layer)
    shortcuts.update(model)
    return model
