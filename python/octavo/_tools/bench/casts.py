"""What the suites of casts share. They are bound by memory, and have hundreds of cases."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from octavo._tools.bench.suite import Decibels, Series, Shape, Trial
from octavo._tools.bench.timers import Outputs, ShortGraphReplay, input_sets

Input = TypeVar("Input")

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# Casts stay under the power limit, so a short turn runs at the same speed as a long one.
cast_series = partial(Series, gpu_timer=ShortGraphReplay, gpu_turn_seconds=2e-3, memory_bound=True)


def normal(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def count_sets(shape: Shape, element_bytes: int, device: torch.device) -> int:
    return input_sets(math.prod(shape) * element_bytes, device, ShortGraphReplay.MAX_CALLS)


def cast_trial(
    sets: int,
    draw: Callable[[], Input],
    cast: Callable[[Input], Outputs],
    check: Callable[..., None],
) -> Trial:
    """Casts `sets` inputs in turn. `check` is given the first input and its outputs."""
    inputs = [draw() for _ in range(sets)]

    def check_first(outputs: Outputs) -> Decibels:
        check(inputs[0], *outputs)
        return {}

    return Trial([partial(cast, each) for each in inputs], check_first)
