"""Checks the contenders of a case, then times them in turns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from octavo._bench.results import Result, Timing
from octavo._bench.suite import SUSTAINED_TURN_SECONDS, Case, Contender, Decibels, WrongResultError
from octavo._bench.timers import Call, Surrounded, Timer, WallClock

ROUNDS = 10
_CPU_TURN_SECONDS = 0.002
_MAX_CACHED_BYTES = 2**33


class OctavoFailedError(Exception):
    """One of Octavo's own contenders gave a wrong result, or none."""


@dataclass(frozen=True)
class _Entrant:
    """A contender that has passed its check."""

    timer: Timer
    copies: int
    signal_to_noise: Decibels
    saved_bytes: int | None

    def time(self, laps: int) -> float:
        return self.timer.seconds(laps) / (laps * self.timer.calls_per_lap * self.copies)


def _admit(contender: Contender, make_timer: Callable[[Sequence[Call]], Timer]) -> _Entrant:
    trial = contender.prepare()
    timer = make_timer(trial.calls) if trial.can_capture else WallClock(trial.calls)
    if trial.surroundings:
        timer = Surrounded(timer, trial.surroundings)
    outputs = timer.outputs() if trial.can_poison else trial.calls[0]()
    return _Entrant(timer, trial.copies, trial.check(outputs), trial.saved_bytes)


def _reason(error: Exception, peer: bool) -> str:
    first_line = str(error).strip().partition("\n")[0] or type(error).__name__
    if isinstance(error, WrongResultError):
        return f"wrong result: {first_line}"
    if not peer:
        return first_line
    return f"{'missing' if isinstance(error, ImportError) else 'refused'}: {first_line}"


def _turns(names: Sequence[str]) -> Iterator[str]:
    """The order of all rounds. It rotates, and every other round runs backwards.

    A contender inherits the clock speed that the one before it left. Rotation alone would always
    give it the same predecessor.
    """
    for index in range(ROUNDS):
        first = index // 2 % len(names)
        order = [*names[first:], *names[:first]]
        yield from reversed(order) if index % 2 else order


def _race(entrants: dict[str, _Entrant], shortest_turn: float) -> dict[str, Timing]:
    # Turns of one length give everyone the same share of the card's power budget.
    lap_seconds = {name: entrant.timer.seconds(1) for name, entrant in entrants.items()}
    turn_seconds = max(shortest_turn, *lap_seconds.values())
    laps = {name: round(turn_seconds / lap) for name, lap in lap_seconds.items()}

    # The first round doesn't count: it puts the card under load.
    for name, entrant in entrants.items():
        entrant.time(laps[name])
    seconds: dict[str, list[float]] = {name: [] for name in entrants}
    for name in _turns(list(entrants)):
        seconds[name].append(entrants[name].time(laps[name]))
    return {
        name: Timing(seconds[name], entrant.signal_to_noise, entrant.saved_bytes)
        for name, entrant in entrants.items()
    }


def measure(
    case: Case,
    device: torch.device,
    gpu_timer: Callable[[Sequence[Call]], Timer],
    gpu_turn_seconds: float = SUSTAINED_TURN_SECONDS,
) -> Result:
    """Times the contenders that pass their checks. The result holds on to no tensor."""
    on_gpu = device.type == "cuda"
    # A capture can't reclaim what earlier cases left, but freeing takes longer than a small case.
    if on_gpu and torch.cuda.memory_reserved(device) > _MAX_CACHED_BYTES:
        torch.cuda.empty_cache()
    make_timer = gpu_timer if on_gpu else WallClock
    turn_seconds = gpu_turn_seconds if on_gpu else _CPU_TURN_SECONDS
    entrants, left_out = {}, {}
    for contender in case.contenders:
        try:
            entrants[contender.name] = _admit(contender, make_timer)
        except Exception as error:  # Peers refuse with anything, down to a failed assertion.
            reason = _reason(error, contender.peer)
            if not contender.peer:
                raise OctavoFailedError(f"{contender.name} at {case.label}: {reason}") from error
            left_out[contender.name] = reason
    timings = _race(entrants, turn_seconds) if entrants else {}
    return Result(case, timings, left_out)
