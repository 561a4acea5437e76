"""The series of `experts` that times the forward product alone, on operands in FP8."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from octavo import Quantized, _core, quantize
from octavo._bridge import host
from octavo._tools.bench.groups import check_groups, equal_sizes, offsets_of
from octavo._tools.bench.suite import Case, Contender, Shape, Trial
from octavo._tools.bench.suites import grouped_layer
from octavo._tools.bench.suites.gemm import FAST_FLOOR_DB, FLOOR_DB
from octavo._tools.bench.timers import Call, GraphReplay, Outputs, input_sets


def _octavo_call(x: Quantized, weight: Quantized, offsets: Tensor) -> Call:
    def call() -> Outputs:
        y = x.data.new_empty(x.shape[0], weight.shape[1], dtype=torch.bfloat16)
        _core.multiply_grouped(host, x.data, x.scale, weight.data, weight.scale, offsets, y)
        return (y,)

    return call


def _torch_call(x: Quantized, weight: Quantized, offsets: Tensor, fast: bool = False) -> Call:
    if x.data.is_cpu:
        raise ValueError("PyTorch has no grouped FP8 product on the CPU")
    scales = x.scale.squeeze(-1).contiguous(), weight.scale.squeeze(-1).contiguous()
    product = partial(torch._scaled_grouped_mm, x.data, weight.data.mT, *scales, offsets)
    return lambda: (product(out_dtype=torch.bfloat16, use_fast_accum=fast),)


def _trial(
    make_call: Callable[[Quantized, Quantized, Tensor], Call],
    floor_db: float,
    shape: Shape,
    device: torch.device,
) -> Trial:
    experts, tokens, out_features, in_features = shape
    sizes = equal_sizes(tokens, experts)
    offsets = offsets_of(sizes, device)

    def draw(*rows: int) -> Quantized:
        return quantize(torch.randn(*rows, in_features, dtype=torch.bfloat16, device=device))

    count = input_sets((tokens + experts * out_features) * in_features, device)
    sets = [(draw(tokens), draw(experts, out_features)) for _ in range(count)]

    def operands(group: int, rows: slice) -> tuple[Tensor, Tensor]:
        x, weight = sets[0]
        real_weight = weight.data[group].float() * weight.scale[group]
        return x.data[rows].float() * x.scale[rows], real_weight.mT

    return Trial(
        [make_call(x, weight, offsets) for x, weight in sets],
        lambda outputs: {"Y": check_groups("Y", outputs[0], sizes, operands, floor_db)},
    )


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    fast = partial(_trial, partial(_torch_call, fast=True), FAST_FLOOR_DB, shape, device)
    contenders = [
        Contender("octavo row", partial(_trial, _octavo_call, FLOOR_DB, shape, device)),
        Contender("torch row", partial(_trial, _torch_call, FLOOR_DB, shape, device), peer=True),
        Contender("torch row fast", fast, peer=True),
    ]
    yield Case(shape, 2 * math.prod(shape[1:]), contenders)


SERIES = replace(
    grouped_layer.SERIES,
    name="product",
    cases=_cases,
    comparisons=[("octavo row", "torch row"), ("octavo row", "torch row fast")],
    gpu_timer=GraphReplay,
)
