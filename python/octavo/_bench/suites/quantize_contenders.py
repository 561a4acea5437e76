"""The contenders of `quantize`: Octavo both ways, and PyTorch and torchao by rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from octavo import Quantized, quantize
from octavo._bench.cast_reference import (
    AMAX_FLOOR,
    E4M3,
    LARGEST,
    check_dequantized,
    check_quantized,
    check_rounded,
    floor_to_power_of_two,
)
from octavo._bench.casts import cast_trial, count_sets, normal
from octavo._bench.compiling import compile_static, fill_cache
from octavo._bench.suite import Shape, Trial
from octavo._bench.timers import Outputs
from octavo._granularity import Granularity, scale_shape, transposed


@dataclass(frozen=True)
class Task:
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
    task: Task, cast: Callable[[Tensor], Outputs], check: Callable[..., None]
) -> Trial:
    def draw() -> Tensor:
        x = normal(task.shape, task.dtype, task.device)
        return x.mT if task.transposed else x

    return cast_trial(count_sets(task.shape, task.dtype.itemsize, task.device), draw, cast, check)


def quantize_trial(task: Task) -> Trial:
    def cast(x: Tensor) -> Outputs:
        q = quantize(x, task.granularity, power_of_two=task.power_of_two)
        return q.data, q.scale

    check = partial(check_quantized, granularity=task.granularity, power_of_two=task.power_of_two)
    return _quantizer_trial(task, cast, check)


def dequantize_trial(task: Task) -> Trial:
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


def eager_trial(task: Task) -> Trial:
    return _quantizer_trial(task, lambda x: _by_rows(x, task.power_of_two), check_rounded)


def compiled_trial(task: Task) -> Trial:
    by_rows = compile_static(_by_rows)
    return _quantizer_trial(task, lambda x: by_rows(x, task.power_of_two), check_rounded)


def precompile(task: Task) -> None:
    x = torch.empty(task.shape, dtype=task.dtype, device=task.device)
    fill_cache(_by_rows, x.mT if task.transposed else x, task.power_of_two)


def torchao_trial(task: Task) -> Trial:
    kernels = import_module("torchao.prototype.moe_training.kernels.float8_rowwise")

    def cast(x: Tensor) -> Outputs:
        outputs: Outputs = kernels.triton_fp8_rowwise_3d_transpose_rhs(x, E4M3, task.power_of_two)
        return outputs

    def check(x: Tensor, codes: Tensor, multiplier: Tensor) -> None:
        # Its codes lie in memory as Octavo's do, but come as a transposed view.
        check_rounded(x, codes.mT, 1 / multiplier.unsqueeze(-1))

    return _quantizer_trial(task, cast, check)
