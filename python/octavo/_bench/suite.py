"""What a suite tells the harness."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from octavo._bench.timers import Call, Outputs, Timer

Shape = tuple[int, ...]
Decibels = dict[str, float]


class WrongResultError(Exception):
    """A check's verdict on a contender's outputs."""


@dataclass(frozen=True)
class Trial:
    """A contender with its inputs, ready to run."""

    calls: Sequence[Call]
    """One for each set of inputs."""
    check: Callable[[Outputs], Decibels]
    """Given the first call's outputs, returns their signal to noise or raises WrongResultError."""
    copies: int = 1
    """How many times a call does the case's work."""


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[], Trial]
    """Draws inputs of its own, so that what another contender left in memory can't pass a check."""
    peer: bool = False
    """A peer that fails is left out. Any other failure ends the run."""


@dataclass(frozen=True)
class Case:
    shape: Shape
    work: int
    """Operations or bytes, as the suite's unit has it."""
    contenders: Sequence[Contender]

    @property
    def label(self) -> str:
        return ",".join(map(str, self.shape))


@dataclass(frozen=True)
class Unit:
    name: str
    work_per_second: float


TERAFLOPS = Unit("TFLOP/s", 1e12)
GIGABYTES = Unit("GB/s", 1e9)


@dataclass(frozen=True)
class Suite:
    name: str
    axes: tuple[str, ...]
    gpu_shapes: Sequence[Shape]
    cpu_shapes: Sequence[Shape]
    cases: Callable[[Shape, torch.device], Iterable[Case]]
    comparisons: Sequence[tuple[str, str]]
    """Pairs of contenders: Octavo's, then the peer that it is like."""
    unit: Unit
    gpu_timer: Callable[[Sequence[Call]], Timer]
