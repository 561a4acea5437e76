"""`quantize` and `dequantize` as shares of the ceiling, and beside PyTorch and torchao."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from octavo import Quantized, quantize
from octavo._ops.granularities import Granularity, scale_shape, transposed
from octavo._tools.bench.cast_reference import (
    AMAX_FLOOR,
    E4M3,
    LARGEST,
    check_dequantized,
    check_quantized,
    check_rounded,
    floor_to_power_of_two,
)
from octavo._tools.bench.casts import DTYPES, cast_series, cast_trial, count_sets, normal
from octavo._tools.bench.compiling import compile_static, fill_cache
from octavo._tools.bench.row_shapes import ROW_SHAPES
from octavo._tools.bench.suite import GIGABYTES, Case, Contender, Shape, Suite, Trial
from octavo._tools.bench.suites import gradient
from octavo._tools.bench.timers import Outputs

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


@dataclass(frozen=True)
class _Task:
    """What the contenders of a case do."""

    shape: Shape
    """Of the input as it is stored."""
    dtype: torch.dtype
    device: torch.device
    granularity: Granularity = "row"
    transposed: bool = False
    """Whether the input is read through `.mT`."""
    power_of_two: bool = False

    @property
    def moved_bytes(self) -> int:
        *leading, rows, columns = self.shape
        shape = (*leading, columns, rows) if self.transposed else self.shape
        scale_bytes = math.prod(scale_shape(shape, self.granularity)) * torch.float32.itemsize
        return math.prod(shape) * (self.dtype.itemsize + E4M3.itemsize) + scale_bytes


def _quantizer_trial(
    task: _Task, cast: Callable[[Tensor], Outputs], check: Callable[..., None]
) -> Trial:
    def draw() -> Tensor:
        x = normal(task.shape, task.dtype, task.device)
        return x.mT if task.transposed else x

    return cast_trial(count_sets(task.shape, task.dtype.itemsize, task.device), draw, cast, check)


def _quantize_trial(task: _Task) -> Trial:
    def cast(x: Tensor) -> Outputs:
        q = quantize(x, task.granularity, power_of_two=task.power_of_two)
        return q.data, q.scale

    check = partial(check_quantized, granularity=task.granularity, power_of_two=task.power_of_two)
    return _quantizer_trial(task, cast, check)


def _dequantize_trial(task: _Task) -> Trial:
    def draw() -> Quantized:
        x = normal(task.shape, task.dtype, task.device)
        if task.transposed:
            return quantize(x, transposed(task.granularity)).mT
        return quantize(x, task.granularity)

    return cast_trial(
        count_sets(task.shape, E4M3.itemsize, task.device),
        draw,
        lambda q: (q.dequantize(task.dtype),),
        partial(check_dequantized, dtype=task.dtype),
    )


def _by_rows(x: Tensor, power_of_two: bool) -> Outputs:
    multiplier = LARGEST / x.abs().amax(-1, keepdim=True).float().clamp(min=AMAX_FLOOR)
    if power_of_two:
        multiplier = floor_to_power_of_two(multiplier)
    codes = (x.float() * multiplier).clamp(-LARGEST, LARGEST).to(E4M3)
    # The codes would otherwise keep the strides of a transposed x.
    return codes.contiguous(), 1 / multiplier


def _torch_trial(task: _Task) -> Trial:
    by_rows = _by_rows if task.device.type == "cpu" else compile_static(_by_rows)
    return _quantizer_trial(task, lambda x: by_rows(x, task.power_of_two), check_rounded)


def _precompile(task: _Task) -> None:
    x = torch.empty(task.shape, dtype=task.dtype, device=task.device)
    fill_cache(_by_rows, x.mT if task.transposed else x, task.power_of_two)


def _torchao_trial(task: _Task) -> Trial:
    kernels = import_module("torchao.prototype.moe_training.kernels.float8_rowwise")

    def cast(x: Tensor) -> Outputs:
        outputs: Outputs = kernels.triton_fp8_rowwise_3d_transpose_rhs(x, E4M3, task.power_of_two)
        return outputs

    def check(x: Tensor, codes: Tensor, multiplier: Tensor) -> None:
        # Its codes lie in memory as Octavo's do, but come as a transposed view.
        check_rounded(x, codes.mT, 1 / multiplier.unsqueeze(-1))

    return _quantizer_trial(task, cast, check)


def _both_ways(task: _Task) -> list[Contender]:
    return [
        Contender(_QUANTIZE, partial(_quantize_trial, task)),
        Contender(_DEQUANTIZE, partial(_dequantize_trial, task)),
    ]


def _torch(task: _Task) -> Contender:
    prepare = partial(_torch_trial, task)
    if task.device.type == "cpu":
        return Contender(_EAGER, prepare, peer=True)
    return Contender(_COMPILED, prepare, peer=True, precompilations=[partial(_precompile, task)])


def _row_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    for dtype in DTYPES:
        task = _Task(shape, dtype, device)
        contenders = _both_ways(task)
        # Compiling takes far longer than timing, so it is done for one dtype.
        if device.type == "cpu" or dtype == torch.bfloat16:
            contenders.append(_torch(task))
        yield Case(shape, task.moved_bytes, contenders, dtype)


def _granularity_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    for variant, (granularity, is_transposed) in _VARIANTS.items():
        task = _Task(shape, torch.bfloat16, device, granularity, is_transposed)
        yield Case(shape, task.moved_bytes, _both_ways(task), task.dtype, variant)


def _expert_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    task = _Task(shape, torch.bfloat16, device, transposed=True, power_of_two=True)
    contenders = [Contender(_QUANTIZE, partial(_quantize_trial, task)), _torch(task)]
    if device.type == "cuda":
        contenders.append(Contender(_TORCHAO, partial(_torchao_trial, task), peer=True))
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
SUITE = Suite("quantize", [_ROWS, _GRANULARITIES, gradient.SERIES, _EXPERTS], GIGABYTES)
