"""Checks the contenders of a case, then times them in turns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from octavo._tools.bench.results import Result, Timing
from octavo._tools.bench.suite import Case, Contender, Decibels, WrongResultError
from octavo._tools.bench.timers import SUSTAINED_TURN_SECONDS, Call, Surrounded, Timer, WallClock

ROUNDS = 10
DOES_NOT_FIT = "doesn't fit in the GPU's memory"
_CPU_TURN_SECONDS = 0.002
_MAX_CACHED_BYTES = 2**33


class OctavoFailedError(Exception):
    """One of Octavo's own contenders gave a wrong result, or none."""


@dataclass(frozen=True)
class _Checked:
    """A contender that has passed its check."""

    timer: Timer
    copies: int
    signal_to_noise: Decibels
    saved_bytes: int | None
    peak_bytes: int | None

    def time(self, laps: int) -> float:
        return self.timer.seconds(laps) / (laps * self.timer.calls_per_lap * self.copies)


def _check(contender: Contender, make_timer: Callable[[Sequence[Call]], Timer]) -> _Checked:
    trial = contender.prepare()
    timer = make_timer(trial.calls) if trial.can_capture else WallClock(trial.calls)
    if trial.surroundings:
        timer = Surrounded(timer, trial.surroundings)
    outputs = timer.outputs() if trial.can_poison else trial.calls[0]()
    return _Checked(timer, trial.copies, trial.check(outputs), trial.saved_bytes, trial.peak_bytes)


def reason_of(error: Exception, peer: bool) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return DOES_NOT_FIT
    first_line = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, WrongResultError):
        return f"wrong result: {first_line}"
    if not peer:
        return first_line
    return f"{'missing' if isinstance(error, ImportError) else 'refused'}: {first_line}"


def _turns(names: Sequence[str]) -> Iterator[str]:
    """The contenders' order over all rounds. It rotates, and every other round is reversed.

    A contender inherits the clock speed that the one before it left. Rotation alone would always
    give it the same predecessor.
    """
    for index in range(ROUNDS):
        first = index // 2 % len(names)
        order = [*names[first:], *names[:first]]
        yield from reversed(order) if index % 2 else order


def _time_in_turns(checked: dict[str, _Checked], shortest_turn: float) -> dict[str, Timing]:
    # Turns of one length give everyone the same share of the card's power budget.
    lap_seconds = {name: each.timer.seconds(1) for name, each in checked.items()}
    turn_seconds = max(shortest_turn, *lap_seconds.values())
    laps = {name: round(turn_seconds / lap) for name, lap in lap_seconds.items()}

    # The first round doesn't count: it puts the card under load.
    for name, each in checked.items():
        each.time(laps[name])
    seconds: dict[str, list[float]] = {name: [] for name in checked}
    for name in _turns(list(checked)):
        seconds[name].append(checked[name].time(laps[name]))
    return {
        name: Timing(seconds[name], each.signal_to_noise, each.saved_bytes, each.peak_bytes)
        for name, each in checked.items()
    }


def measure(
    case: Case,
    device: torch.device,
    gpu_timer: Callable[[Sequence[Call]], Timer],
    gpu_turn_seconds: float = SUSTAINED_TURN_SECONDS,
) -> Result:
    """Times the contenders that pass their checks. The result holds on to no tensor."""
    on_gpu = device.type == "cuda"
    # CUDA graph capture can't reuse cached memory. Freeing it is slow, so wait until there is much.
    if on_gpu and torch.cuda.memory_reserved(device) > _MAX_CACHED_BYTES:
        torch.cuda.empty_cache()
    make_timer = gpu_timer if on_gpu else WallClock
    turn_seconds = gpu_turn_seconds if on_gpu else _CPU_TURN_SECONDS
    checked, left_out = {}, {}
    for contender in case.contenders:
        try:
            checked[contender.name] = _check(contender, make_timer)
        except Exception as error:  # A peer may raise anything, even an AssertionError.
            reason = reason_of(error, contender.peer)
            if not contender.peer:
                raise OctavoFailedError(f"{contender.name} at {case.label}: {reason}") from error
            left_out[contender.name] = reason
    timings = _time_in_turns(checked, turn_seconds) if checked else {}
    return Result(case, timings, left_out)
