"""`quantize` and `dequantize` as shares of the ceiling, and beside PyTorch and torchao."""

from collections.abc import Iterator
from functools import partial

import torch

from octavo._bench.casts import DTYPES, cast_series
from octavo._bench.row_shapes import ROW_SHAPES
from octavo._bench.suite import GIGABYTES, Case, Contender, Shape, Suite
from octavo._bench.suites import gradient
from octavo._bench.suites.quantize_contenders import (
    Task,
    compiled_trial,
    dequantize_trial,
    eager_trial,
    precompile,
    quantize_trial,
    torchao_trial,
)
from octavo._granularity import Granularity

_QUANTIZE = "octavo quantize"
_DEQUANTIZE = "octavo dequantize"
_COMPILED = "compiled torch"
_EAGER = "eager torch"
_TORCHAO = "torchao"

# A granularity, and whether the input is transposed.
_VARIANTS: dict[str, tuple[Granularity, bool]] = {
    "tensor": ("tensor", False),
    "column": ("column", False),
    "1x128": ((1, 128), False),
    "128x1": ((128, 1), False),
    "128x128": ((128, 128), False),
    ".mT row": ("row", True),
    ".mT column": ("column", True),
    ".mT 128x128": ((128, 128), True),
}


def _both_ways(task: Task) -> list[Contender]:
    return [
        Contender(_QUANTIZE, partial(quantize_trial, task)),
        Contender(_DEQUANTIZE, partial(dequantize_trial, task)),
    ]


def _torch(task: Task) -> Contender:
    if task.device.type == "cpu":
        return Contender(_EAGER, partial(eager_trial, task), peer=True)
    prepare = partial(compiled_trial, task)
    return Contender(_COMPILED, prepare, peer=True, precompilations=[partial(precompile, task)])


def _row_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    for dtype in DTYPES:
        task = Task(shape, dtype, device)
        contenders = _both_ways(task)
        # Compiling takes far longer than timing, so it is done for one dtype.
        if device.type == "cpu" or dtype == torch.bfloat16:
            contenders.append(_torch(task))
        yield Case(shape, task.moved_bytes, contenders, dtype)


def _granularity_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    for variant, (granularity, transposed) in _VARIANTS.items():
        task = Task(shape, torch.bfloat16, device, granularity, transposed)
        yield Case(shape, task.moved_bytes, _both_ways(task), task.dtype, variant)


def _expert_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    task = Task(shape, torch.bfloat16, device, transposed=True, power_of_two=True)
    contenders = [Contender(_QUANTIZE, partial(quantize_trial, task)), _torch(task)]
    if device.type == "cuda":
        contenders.append(Contender(_TORCHAO, partial(torchao_trial, task), peer=True))
    yield Case(shape, task.moved_bytes, contenders, task.dtype)


_ROWS = cast_series(
    name="rows",
    axes=("rows", "columns"),
    gpu_shapes=ROW_SHAPES,
    cpu_shapes=[(32, 32), (267, 513), (4096, 4096)],
    cases=_row_cases,
    comparisons=[(_QUANTIZE, _COMPILED), (_QUANTIZE, _EAGER)],
)
_GRANULARITIES = cast_series(
    name="granularities",
    axes=("rows", "columns"),
    gpu_shapes=[(16384, 4096)],
    cpu_shapes=[(512, 384)],
    cases=_granularity_cases,
)
_EXPERTS = cast_series(
    name="experts",
    axes=("experts", "rows", "columns"),
    gpu_shapes=[(8, 4096, 1024), (16, 20480, 5120)],
    cpu_shapes=[(4, 256, 128)],
    cases=_expert_cases,
    comparisons=[(_QUANTIZE, _COMPILED), (_QUANTIZE, _EAGER), (_QUANTIZE, _TORCHAO)],
)
SUITE = Suite("quantize", GIGABYTES, [_ROWS, _GRANULARITIES, gradient.SERIES, _EXPERTS])
