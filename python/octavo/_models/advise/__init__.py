"""Says what `convert` would do to a model and what that would gain, from shapes alone."""

from typing import SupportsIndex

import torch

from octavo import _core
from octavo._layers.recipe import check_recipe
from octavo._models.advise.advice import Advice, Row
from octavo._models.convert import classes
from octavo._models.convert.arguments import check_filter, check_model, token_count
from octavo._models.convert.decisions import Decision, Filter, decide
from octavo._models.convert.example import Example, tokens_of


def _carries_totals(decision: Decision) -> bool:
    """A group's time and memory are counted once, with its first layer."""
    group = decision.plan.group
    return group is None or decision.layer is group.layers[0]


def _bf16_seconds(decision: Decision) -> float:
    return decision.plan.prediction.bf16.seconds if _carries_totals(decision) else 0.0


def _row(decision: Decision, all_seconds: float) -> Row:
    prediction, stack = decision.plan.prediction, decision.plan.stack
    features = (
        (stack.in_features, stack.out_features) if stack else classes.features(decision.layer)
    )
    saved = prediction.bf16.saved_bytes - prediction.fp8.saved_bytes
    return Row(
        decision.name,
        *features,
        speedup=prediction.speedup,
        convert=decision.convert,
        reason=decision.reason,
        saved_bytes=saved if decision.convert and _carries_totals(decision) else 0,
        work_share=_bf16_seconds(decision) / all_seconds if all_seconds else 0.0,
        recipe=decision.plan.recipe,
        experts=stack.experts if stack else None,
        experts_per_token=stack.experts_per_token if stack else None,
    )


def _joint_speedup(decisions: list[Decision]) -> float:
    before = after = 0.0
    for decision in filter(_carries_totals, decisions):
        prediction = decision.plan.prediction
        before += prediction.bf16.seconds
        after += prediction.fp8.seconds if decision.convert else prediction.bf16.seconds
    return before / after if after else 1.0


def advise(
    model: torch.nn.Module,
    recipe: str = "rowwise",
    *,
    filter: Filter | None = None,
    tokens: SupportsIndex = 8192,
    example: Example | None = None,
) -> Advice:
    """What `convert` would do with these arguments, and the predicted gain for each layer.

    It needs no GPU and reads no weights, so `model` may be on the meta device. It is not changed.
    The result prints as a table, and is a sequence of rows.
    """
    check_model("advise", model)
    check_recipe("advise", recipe)
    check_filter("advise", filter)
    tokens = token_count("advise", tokens)
    rows = tokens_of("advise", model, example)
    decisions = decide(model, recipe, filter=filter, tokens=tokens, tokens_of=rows)
    all_seconds = sum(map(_bf16_seconds, decisions))
    return Advice(
        rows=tuple(_row(decision, all_seconds) for decision in decisions),
        recipe=recipe,
        tokens=max(rows.values()) if rows else tokens,
        speedup=_joint_speedup(decisions),
        cards=tuple(_core.calibration_cards()),
        expert_cards=tuple(_core.expert_calibration_cards()),
    )
