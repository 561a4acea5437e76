"""Checks and times contenders one after the other, on a GPU each in a process of its own.

A process takes with it its memory, the patches of its libraries, and a fault of the GPU.
"""

import math
import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from importlib import import_module

import torch

from octavo._tools.bench.harness import DOES_NOT_FIT, reason_of
from octavo._tools.bench.reference import check_finite
from octavo._tools.bench.results import Result, Timing
from octavo._tools.bench.suite import Case, Contender
from octavo._tools.bench.timers import WallClock

ROUNDS = 5
# Contenders can't take turns, so each puts the card under load itself, until its clock has settled.
_WARM_UP_SECONDS = 1.0
_ROUND_SECONDS = 0.3


def _time(contender: Contender, device: torch.device) -> Timing:
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    trial = contender.prepare()
    (call,) = trial.calls
    decibels = trial.check(call())
    timer, laps = WallClock([call]), 1
    if on_gpu:
        seconds = timer.seconds(1)
        timer.seconds(int(_WARM_UP_SECONDS / seconds))
        laps = math.ceil(_ROUND_SECONDS / seconds)
        torch.cuda.reset_peak_memory_stats()
    rounds = [timer.seconds(laps) / laps for _ in range(ROUNDS)]
    peak_bytes = torch.cuda.max_memory_allocated() if on_gpu else None
    # NaN draws less power than numbers do.
    check_finite("the result after the timed calls", call()[0])
    return Timing(rounds, decibels, peak_bytes=peak_bytes)


def time_here(contender: Contender, device: torch.device) -> Timing | str:
    """Its timing, or why it has none."""
    try:
        return _time(contender, device)
    except Exception as error:  # A peer may raise anything, even an AssertionError.
        return reason_of(error, contender.peer)


def _get_ready(modules: tuple[str, ...]) -> None:
    # What a library prints must stay out of a JSON document.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for module in modules:
        with suppress(ImportError):
            import_module(module)


class Workers:
    """The next contender's process imports `modules` while this one's builds its model."""

    def __init__(self, *modules: str) -> None:
        self._modules = modules
        self._next: ProcessPoolExecutor | None = None

    def _start(self) -> ProcessPoolExecutor:
        # A forked process can't use CUDA.
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(_get_ready, self._modules)
        return pool

    def time(self, contender: Contender, device: torch.device) -> Timing | str:
        with self._next or self._start() as pool:
            self._next = self._start()
            try:
                return pool.submit(time_here, contender, device).result()
            except BrokenProcessPool:
                return "its process died"

    def close(self) -> None:
        if self._next is not None:
            self._next.shutdown()


def measure(case: Case, device: torch.device, workers: Workers) -> Iterator[tuple[str, Result]]:
    """Yields each contender's name when it is done, with the result so far.

    A failure of Octavo's is listed like a peer's, so that the others still run.
    """
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.empty_cache()
    result = Result(case, {}, {})
    for contender in case.contenders:
        outcome = (workers.time if on_gpu else time_here)(contender, device)
        if isinstance(outcome, str):
            result.left_out[contender.name] = outcome
        else:
            result.timings[contender.name] = outcome
        yield contender.name, result


def predict(result: Result) -> None:
    """Adds what `advise` says. A model that it can't build has failed for that reason already."""
    for contender in result.case.contenders:
        if contender.predict and result.left_out.get(contender.name) in (None, DOES_NOT_FIT):
            result.predicted[contender.name] = contender.predict()


def failures(result: Result) -> Iterator[str]:
    """Of Octavo's contenders. A model that is too large for the card is no fault."""
    for contender in result.case.contenders:
        reason = result.left_out.get(contender.name, DOES_NOT_FIT)
        if not contender.peer and reason != DOES_NOT_FIT:
            yield f"{contender.name} at {result.case.label}: {reason}"
