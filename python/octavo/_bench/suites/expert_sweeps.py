"""The series of `experts` that find how many tokens an expert needs, beside the cost model."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from octavo import _core
from octavo._bench.mixtures import FAMILIES, Sizes, sizes_of
from octavo._bench.routed_experts import experts_case
from octavo._bench.suite import BRIEF_TURN_SECONDS, Case, Series, Shape
from octavo._bench.suites import grouped_layer
from octavo._bench.timers import WallClock

_RECIPE = _core.Recipe.rowwise
_TOKENS_EACH = (64, 128, 256, 512, 1024, 2048)
_SIZES = [
    usual._replace(tokens=each * usual.experts // usual.top)
    for usual in (family.usual for family in FAMILIES)
    for each in _TOKENS_EACH
]


def _labelled(case: Case, rows: int, prediction: _core.Prediction) -> Case:
    each = rows / case.shape[0]
    return replace(case, variant=f"{each:.0f} each", predicted_ratio=prediction.speedup)


def _layer_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    experts, rows, out_features, in_features = shape
    prediction = _core.predict_grouped_layer(_RECIPE, rows, experts, in_features, out_features)
    yield _labelled(grouped_layer.balanced_case(shape, device, [_RECIPE.name]), rows, prediction)


def _block_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    experts, top, tokens, width, hidden = sizes = sizes_of(shape)
    prediction = _core.predict_experts(_RECIPE, tokens, experts, top, width, hidden, True, True)
    yield _labelled(experts_case(sizes, device, [_RECIPE.name]), sizes.rows, prediction)


LAYER_SERIES = Series(
    name="layer-sweep",
    axes=grouped_layer.AXES,
    gpu_shapes=[(sizes.experts, sizes.rows, sizes.hidden, sizes.width) for sizes in _SIZES],
    cpu_shapes=grouped_layer.CPU_SHAPES,
    cases=_layer_cases,
    comparisons=[(f"octavo {_RECIPE.name}", "bf16")],
    gpu_timer=WallClock,
    gpu_turn_seconds=BRIEF_TURN_SECONDS,
)
BLOCK_SERIES = replace(
    LAYER_SERIES,
    name="block-sweep",
    axes=Sizes._fields,
    gpu_shapes=_SIZES,
    cpu_shapes=[(4, 2, 96, 64, 128)],
    cases=_block_cases,
    needs="transformers",
)
