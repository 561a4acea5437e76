"""The series of `graph` that times the passes, on one graph and on the same nodes in parts."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch

from octavo._core import Activation
from octavo._core import graph as ir
from octavo._tools.bench.suite import (
    Case,
    Contender,
    Decibels,
    Series,
    Shape,
    Trial,
    Unit,
    WrongResultError,
)
from octavo._tools.bench.timers import Outputs, WallClock

WHOLE, PARTS = "octavo whole", "octavo parts"

NODES_IN_A_LAYER = 25
_WIDTH = 256
_LARGEST_CODE = 448


def chain(layers: int) -> ir.Graph:
    """Square linear layers with a bias and GELU, whose operands are as `fake_quantize` has them."""
    graph = ir.Graph()
    float32, bfloat16, width = ir.DType.float32, ir.DType.bfloat16, ir.Length(_WIDTH)
    multiply, divide, plus = (
        ir.Arithmetic(ir.ArithmeticKind[name]) for name in ("multiply", "divide", "add")
    )

    def add(operation: "ir._Operation", *operands: int, dtype: ir.DType, rank: int = 2) -> int:
        result = ir.Type.contiguous(dtype, [width] * rank)
        return graph.add(operation, list(operands), result, next(origins))

    def given(dtype: ir.DType, rank: int) -> int:
        return add(ir.Outside("an input", False), dtype=dtype, rank=rank)

    def rounded(x: int) -> int:
        scale = given(float32, 0)
        multiplier = add(divide, one, scale, dtype=float32, rank=0)
        scaled = add(multiply, add(ir.Cast(), x, dtype=float32), multiplier, dtype=float32)
        clamped = add(ir.Clamp(-_LARGEST_CODE, _LARGEST_CODE), scaled, dtype=float32)
        marked = add(ir.MarkInfinities(), clamped, x, dtype=float32)
        codes = add(ir.Cast(), marked, dtype=ir.DType.e4m3)
        values = add(multiply, add(ir.Cast(), codes, dtype=float32), scale, dtype=float32)
        return add(ir.Cast(), values, dtype=bfloat16)

    origins = itertools.count()
    one, x = add(ir.Constant(1), dtype=float32, rank=0), given(bfloat16, 2)
    for _ in range(layers):
        y = add(ir.Product(), rounded(x), rounded(given(bfloat16, 2)), dtype=bfloat16)
        y = add(plus, y, given(bfloat16, 1), dtype=bfloat16)
        x = add(ir.Activate(Activation.gelu), y, dtype=bfloat16)
    graph.add(ir.Outside("the output", False), [x], None, next(origins))
    return graph


def _trial(layers: int, graphs: int) -> Trial:
    graph = chain(layers)

    def call() -> Outputs:
        reports = (ir.rewrite(graph).products for _ in range(graphs))
        return (torch.tensor([sum(row.rewritten for row in report) for report in reports]),)

    def check(outputs: Outputs) -> Decibels:
        if (fewest := int(outputs[0].min())) != layers:
            raise WrongResultError(f"{fewest} of {layers} products were rewritten")
        return {}

    return Trial([call], check)


def _cases(shape: Shape, _: torch.device) -> Iterator[Case]:
    nodes, parts = shape
    layers = math.ceil(nodes / parts / NODES_IN_A_LAYER)
    contenders = [
        Contender(WHOLE, partial(_trial, layers * parts, 1)),
        Contender(PARTS, partial(_trial, layers, parts)),
    ]
    yield Case(shape, layers * parts * NODES_IN_A_LAYER, contenders)


SERIES = Series(
    name="passes",
    axes=("nodes", "parts"),
    gpu_shapes=[(10_000, 10)],
    cpu_shapes=[(10_000, 10)],
    cases=_cases,
    comparisons=[(WHOLE, PARTS)],
    gpu_timer=WallClock,
    unit=Unit("nodes/ms", 1e3),
)
