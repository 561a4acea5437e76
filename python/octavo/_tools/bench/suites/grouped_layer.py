"""The series of `experts` that time `grouped_linear`, forward and backward, in eager mode."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from octavo._layers.moe import grouped_linear
from octavo._tools.bench import torchao_grouped
from octavo._tools.bench.groups import (
    Split,
    balanced_sizes,
    check_groups,
    copy_count,
    equal_sizes,
    offsets_of,
    skewed_sizes,
)
from octavo._tools.bench.suite import Case, Contender, Decibels, Series, Shape, Trial, words
from octavo._tools.bench.timers import Outputs, WallClock

RECIPES = ("rowwise", "blockwise")
AXES = ("experts", "tokens", "out", "in")
GPU_SHAPES = [
    (8, 16384, 14336, 4096),
    (16, 16384, 8192, 5120),
    (32, 32768, 2048, 7168),
    (128, 65536, 768, 2048),
]
CPU_SHAPES = [(4, 192, 64, 128)]

_BF16_FLOOR_DB = 40
_FP8_FLOOR_DB = 27
# It has fast accumulation in all three products.
_TORCHAO_FLOOR_DB = 25


@dataclass(frozen=True)
class _Method:
    layer: Callable[[Tensor, Tensor, Tensor], Tensor]
    floor_db: float
    group_multiple: int = 1


@dataclass(frozen=True)
class _Setting:
    split: Split
    transposed: bool = False
    """The weight is stored as [E, K, N]."""


_EQUAL = _Setting(equal_sizes)
_OTHER_SETTINGS = {
    "skewed": _Setting(skewed_sizes),
    "transposed": _Setting(equal_sizes, transposed=True),
}


def _bf16_layer(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    return torch._grouped_mm(x, weight.mT, offsets)


def _trial(method: _Method, setting: _Setting, shape: Shape, device: torch.device) -> Trial:
    experts, tokens, out_features, in_features = shape
    sizes = setting.split(tokens, experts)
    # The kernel's own refusal is an assertion on the device, after which nothing else can run.
    if any(size % method.group_multiple for size in sizes):
        raise ValueError(f"each group must have a multiple of {method.group_multiple} rows")
    offsets = offsets_of(sizes, device)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)

    def maybe_transposed(weight: Tensor) -> Tensor:
        return weight.mT if setting.transposed else weight

    stored = (in_features, out_features) if setting.transposed else (out_features, in_features)
    copies = range(copy_count(tokens, experts, out_features * in_features, device))
    weights = [normal(experts, *stored).mul_(in_features**-0.5).requires_grad_() for _ in copies]
    inputs = [normal(tokens, in_features, requires_grad=True) for _ in copies]
    incoming = [normal(tokens, out_features) for _ in copies]

    def step() -> Outputs:
        outputs = [method.layer(inputs[i], maybe_transposed(weights[i]), offsets) for i in copies]
        gradients = torch.autograd.grad(outputs, [*inputs, *weights], incoming)
        return outputs[0].detach(), gradients[0], maybe_transposed(gradients[len(copies)])

    def check(outputs: Outputs) -> Decibels:
        x, w, g = inputs[0], maybe_transposed(weights[0]), incoming[0]
        products: dict[str, Callable[[int, slice], tuple[Tensor, Tensor]]] = {
            "Y": lambda group, rows: (x[rows], w[group].mT),
            "dX": lambda group, rows: (g[rows], w[group]),
            "dW": lambda _, rows: (g[rows].mT, x[rows]),
        }
        return {
            name: check_groups(name, result, sizes, operands, method.floor_db)
            for (name, operands), result in zip(products.items(), outputs, strict=True)
        }

    return Trial([step], check, copies=len(copies))


def _contenders(
    recipes: Iterable[str], setting: _Setting, shape: Shape, device: torch.device
) -> Iterator[Contender]:
    """A contender for each of `recipes`, then one for bf16."""
    for recipe in recipes:
        ours = _Method(partial(grouped_linear, recipe=recipe), _FP8_FLOOR_DB)
        yield Contender(f"octavo {recipe}", partial(_trial, ours, setting, shape, device))
    plain = _Method(_bf16_layer, _BF16_FLOOR_DB)
    yield Contender("bf16", partial(_trial, plain, setting, shape, device), peer=True)


def _case(shape: Shape, contenders: Iterable[Contender]) -> Case:
    return Case(shape, 3 * 2 * math.prod(shape[1:]), list(contenders))


def balanced_case(shape: Shape, device: torch.device, recipes: Iterable[str]) -> Case:
    """A case with balanced groups, as the cost model assumes."""
    return _case(shape, _contenders(recipes, _Setting(balanced_sizes), shape, device))


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    # The settings take turns too, because they are compared with one another.
    contenders = (
        replace(contender, name=words(contender.name, word))
        for word, setting in {"": _EQUAL, **_OTHER_SETTINGS}.items()
        for contender in _contenders(RECIPES, setting, shape, device)
    )
    yield _case(shape, contenders)


def _comparisons(recipe: str) -> Iterator[tuple[str, str]]:
    ours = f"octavo {recipe}"
    yield ours, "bf16"
    for word in _OTHER_SETTINGS:
        yield f"{ours} {word}", f"bf16 {word}"
        yield f"{ours} {word}", ours


def _torchao_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    method = _Method(
        torchao_grouped.grouped_linear, _TORCHAO_FLOOR_DB, torchao_grouped.GROUP_MULTIPLE
    )
    theirs = Contender(
        "torchao",
        partial(_trial, method, _EQUAL, shape, device),
        peer=True,
        precompilations=torchao_grouped.precompilations(shape[0], device),
    )
    *ours, _ = _contenders(RECIPES, _EQUAL, shape, device)
    yield _case(shape, [*ours, theirs])


SERIES = Series(
    name="layer",
    axes=AXES,
    gpu_shapes=GPU_SHAPES,
    cpu_shapes=CPU_SHAPES,
    cases=_cases,
    comparisons=[pair for recipe in RECIPES for pair in _comparisons(recipe)],
    gpu_timer=WallClock,
)
# torchao has a series without bf16: the card cools in its turns, which would favour bf16.
TORCHAO_SERIES = replace(
    SERIES,
    name="torchao",
    cases=_torchao_cases,
    comparisons=[(f"octavo {recipe}", "torchao") for recipe in RECIPES],
)
