"""The two ways to time: CUDA graph replay for kernels, the wall clock for layers."""

import functools
import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch
from torch import Tensor

Outputs = tuple[Tensor, ...]
Call = Callable[[], Outputs]

# How long a contender runs at a time: enough for the card to settle at its power limit's clock.
SUSTAINED_TURN_SECONDS = 0.03
# For dozens of cases in a row, which keep the card under load between them.
SHORT_TURN_SECONDS = 0.02
# The same, where each step keeps the card busy for milliseconds.
SHORTEST_TURN_SECONDS = 0.012
# About 100 us, in which the host launches the first replay.
_HEAD_START_CYCLES = 200_000
# Inputs that this many sets can't push out of L2 are so small that the launch is what is timed.
_MAX_INPUT_SETS = 256


class Timer(Protocol):
    """Runs a contender's calls in laps. Making one warms them up."""

    calls_per_lap: int

    def outputs(self) -> Outputs:
        """What the first call gives, when it is run the way that it is timed."""

    def seconds(self, laps: int) -> float:
        """How long that many laps take together."""


def input_sets(set_bytes: int, device: torch.device, limit: int = _MAX_INPUT_SETS) -> int:
    """How many sets of inputs to rotate over, so that none is in L2 when its turn comes again."""
    if device.type != "cuda":
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return min(math.ceil(2 * cache_bytes / set_bytes), limit)


@contextmanager
def _poisoned_allocations() -> Iterator[None]:
    """PyTorch's deterministic mode fills each new tensor with NaN, or with the largest integer."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # The public switch also imports the compiler stack, which takes seconds.
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(enabled, warn_only=warn_only)


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    """The one stream that all graphs are captured on, since the allocator caches by stream."""
    return torch.cuda.Stream(device_index)


@contextmanager
def _capture(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """`torch.cuda.graph` on the current stream, without emptying the allocator's cache."""
    graph.capture_begin()
    # Garbage-collecting an earlier graph during the capture would invalidate it.
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        graph.capture_end()


class WallClock:
    """A plain loop, in which the host's time counts wherever the device has to wait for it."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self.calls_per_lap = len(calls)
        self._on_gpu = calls[0]()[0].is_cuda
        self.seconds(1)

    def outputs(self) -> Outputs:
        with _poisoned_allocations():
            return self._calls[0]()

    def seconds(self, laps: int) -> float:
        start = self._time_when_idle()
        for _ in range(laps):
            for call in self._calls:
                call()
        return self._time_when_idle() - start

    def _time_when_idle(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


class GraphReplay:
    """The device's time alone. A lap is one replay of a graph that holds every call."""

    # Long enough to hide the gap between two replays.
    GRAPH_SECONDS = 2e-3
    MAX_CALLS = 1024

    def __init__(self, calls: Sequence[Call]) -> None:
        # The graph has only the addresses of the inputs. The calls keep them alive.
        self._calls = calls
        # cuBLAS sets up a workspace for each stream, so warm up on the one that will be captured.
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            passes = math.ceil(self.GRAPH_SECONDS / WallClock(calls).seconds(1))
        passes = min(passes, math.ceil(self.MAX_CALLS / len(calls)))
        self.calls_per_lap = passes * len(calls)

        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream), _capture(self._graph):
            for _ in range(passes):
                # Held for a whole pass, so that the outputs rotate through L2 as the inputs do.
                outputs = [call() for call in calls]
        self._outputs = outputs[0]
        self._graph.replay()

    def outputs(self) -> Outputs:
        # A kernel that escaped the capture, or works only on the first replay, leaves NaN behind.
        for output in self._outputs:
            output.fill_(math.nan if output.is_floating_point() else 0xFF)
        self._graph.replay()
        return self._outputs

    def seconds(self, laps: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(_HEAD_START_CYCLES)
        start.record()
        for _ in range(laps):
            self._graph.replay()
        end.record()
        end.synchronize()
        milliseconds: float = start.elapsed_time(end)
        return milliseconds / 1e3


class ShortGraphReplay(GraphReplay):
    """For hundreds of short cases, where capturing would otherwise take longer than timing."""

    GRAPH_SECONDS = 1e-3
    MAX_CALLS = 64


class Surrounded:
    """Another timer, which runs only within a context."""

    def __init__(self, timer: Timer, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._timer, self._context = timer, context
        self.calls_per_lap = timer.calls_per_lap
        # CUDA loads a kernel at its first launch, which may wait for all that are running.
        timer.outputs()
        timer.seconds(1)

    def outputs(self) -> Outputs:
        with self._context():
            return self._timer.outputs()

    def seconds(self, laps: int) -> float:
        with self._context():
            return self._timer.seconds(laps)
