"""What becomes of each layer, and why. `convert` acts on it and `advise` reports it."""

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

import torch

from octavo import nn
from octavo._convert import classes, dispatched, fusion, inputs, plans, selection
from octavo._convert.plans import Plan

Filter = Callable[[torch.nn.Module, str], bool]


class Decision(NamedTuple):
    name: str
    layer: torch.nn.Module
    convert: bool
    reason: str
    plan: Plan


def _verdict(layer: torch.nn.Module, plan: Plan, tokens: int, force: bool) -> tuple[bool, str]:
    if plan.prediction.gains and not plan.is_held_back:
        return True, f"gains {plan.manner}"
    if force:
        return True, "forced"
    if classes.is_fp8(layer) or dispatched.is_selected(layer):
        return True, "in FP8 already"
    # A predicted gain may be within the model's error, or a loss on a slower host.
    aim = "for a sure gain" if plan.prediction.speedup > 1 else "to gain"
    return False, f"too small {aim} at tokens={tokens}, unless force=True"


def _has_plain_projections(module: object) -> TypeGuard[nn.SparseMLP]:
    """A SparseMLP whose layers are wrapped or parametrized calls them one by one, in any recipe."""
    return isinstance(module, nn.SparseMLP) and all(
        type(layer) in (torch.nn.Linear, nn.Linear) for layer in (module.up_proj, module.down_proj)
    )


def decide(
    model: torch.nn.Module,
    recipe: str,
    *,
    filter: Filter | None,
    tokens: int,
    fuse: bool,
    force: bool,
) -> list[Decision]:
    """One decision for each linear layer and stack of experts, in order. Nothing is changed."""
    layers = list(selection.layers(model))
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
    sparse_mlp_of: dict[torch.nn.Module, nn.SparseMLP] = {
        layer: mlp
        for mlp in model.modules()
        if _has_plain_projections(mlp)
        for layer in (mlp.up_proj, mlp.down_proj)
    }
    kept = inputs.with_kept_input(model)
    parent_of = {child: parent for parent in model.modules() for child in parent.children()}

    decisions = []
    for name, layer, _ in layers:
        if layer in group_of:
            plan = plans.for_group(group_of[layer], recipe, tokens)
        elif layer in sparse_mlp_of:
            plan = plans.for_sparse_mlp(layer, sparse_mlp_of[layer], tokens)
        elif classes.plain_base(layer) is None:
            plan = plans.for_stack(layer, parent_of.get(layer), recipe, tokens, fuse)
        else:
            plan = plans.for_layer(layer, recipe, tokens, layer in kept)
        if layer in obstacles:
            convert, reason = False, obstacles[layer]
        else:
            convert, reason = _verdict(layer, plan, tokens, force)
        decisions.append(Decision(name, layer, convert, reason, plan))
    return decisions
