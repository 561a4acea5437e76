"""What was measured, and the figures that follow from it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from octavo._bench.suite import GIGABYTES, Case, Decibels, Unit

# From here on, neither the launch nor the L2 cache decides a cast's time.
LARGE_ELEMENTS = 32_000_000


@dataclass(frozen=True)
class Timing:
    seconds: Sequence[float]
    """For the case's work done once, from each round."""
    signal_to_noise: Decibels
    saved_bytes: int | None = None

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
    """Why each peer without a timing has none."""

    def rate(self, name: str, unit: Unit) -> float:
        return self.case.work / self.timings[name].median / unit.work_per_second

    def share(self, name: str, ceiling: float) -> float:
        """Of a ceiling in GB/s, for a case whose work is in bytes."""
        return self.rate(name, GIGABYTES) / ceiling

    def ratio(self, ours: str, peer: str) -> float | None:
        """How many times as fast as the peer Octavo is, if both ran."""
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
