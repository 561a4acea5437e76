"""What was measured, and the figures that follow from it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from octavo._tools.bench.suite import GIGABYTES, Case, Decibels, Predicted, Unit, is_called

# From this many elements on, neither the launch nor the L2 cache decides a cast's time.
LARGE_ELEMENTS = 32_000_000
# In a comparison it stands for the fastest peer, or the fastest with the words that follow it.
FASTEST = "fastest"


@dataclass(frozen=True)
class Timing:
    seconds: Sequence[float]
    """For the case's work done once, from each round."""
    signal_to_noise: Decibels
    saved_bytes: int | None = None
    peak_bytes: int | None = None

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        lower, _, upper = statistics.quantiles(self.seconds, method="inclusive")
        return (upper - lower) / self.median


@dataclass(frozen=True)
class Result:
    case: Case
    timings: dict[str, Timing]
    left_out: dict[str, str]
    """Why each contender without a timing has none."""
    predicted: dict[str, Predicted] = field(default_factory=dict)

    def rate(self, name: str, unit: Unit) -> float:
        return self.case.work / self.timings[name].median / unit.work_per_second

    def share(self, name: str, ceiling: float) -> float:
        """A contender's bandwidth as a share of `ceiling`, which is in GB/s."""
        return self.rate(name, GIGABYTES) / ceiling

    def resolve(self, name: str) -> str:
        """The contender that a name of a comparison stands for."""
        first, _, rest = name.partition(" ")
        if first != FASTEST:
            return name
        peers = (each.name for each in self.case.contenders if each.peer and is_called(each, rest))
        timed = (peer for peer in peers if peer in self.timings)
        return min(timed, key=lambda peer: self.timings[peer].median, default=name)

    def ratio(self, ours: str, peer: str) -> float | None:
        """How many times as fast as the peer Octavo is, if both ran."""
        peer = self.resolve(peer)
        if ours not in self.timings or peer not in self.timings:
            return None
        return self.timings[peer].median / self.timings[ours].median


def summarize(results: Sequence[Result], ours: str, peer: str) -> tuple[float, float] | None:
    """The geometric mean and the worst of the ratios, over the cases in which the peer ran."""
    ratios = [ratio for result in results if (ratio := result.ratio(ours, peer)) is not None]
    return (statistics.geometric_mean(ratios), min(ratios)) if ratios else None


def octavo_names(results: Sequence[Result]) -> list[str]:
    contenders = (contender for result in results for contender in result.case.contenders)
    return list(dict.fromkeys(contender.name for contender in contenders if not contender.peer))


def worst_share(results: Sequence[Result], ours: str, ceiling: float) -> float | None:
    """The lowest share of the ceiling among the large shapes, if there are any."""
    large = (result for result in results if math.prod(result.case.shape) >= LARGE_ELEMENTS)
    return min((result.share(ours, ceiling) for result in large), default=None)
