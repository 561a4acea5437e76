"""Results for people."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from octavo._bench.ceiling import CAST
from octavo._bench.results import Result, summarize
from octavo._bench.suite import GIGABYTES, Suite, Unit

_ABSENT = "-"


def _figure(value: float) -> str:
    """At least three significant digits, and no exponent."""
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}"


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=0)
    table.add_column(first, overflow="fold")
    for header in others:
        table.add_column(f" {header}", justify="right", overflow="fold")
    return table


def _speed(result: Result, name: str, unit: Unit) -> tuple[str, str]:
    if name not in result.timings:
        return _ABSENT, _ABSENT
    return _figure(result.timings[name].median * 1e6), _figure(result.rate(name, unit))


def _comparison(suite: Suite, results: Sequence[Result], ours: str, peer: str) -> Group:
    unit = suite.unit
    axes = ",".join(suite.axes)
    table = _table(axes, "octavo us", unit.name, "peer us", unit.name, "spread", "ratio")
    for result in results:
        ratio = result.ratio(ours, peer)
        spread = max(result.timings[name].spread for name in (ours, peer) if name in result.timings)
        table.add_row(
            result.case.label,
            *_speed(result, ours, unit),
            *_speed(result, peer, unit),
            f"{spread:.1%}",
            _ABSENT if ratio is None else f"{ratio:.3f}",
        )
    if summary := summarize(results, ours, peer):
        table.add_section()
        for label, ratio in zip(("geometric mean", "worst"), summary, strict=True):
            table.add_row(label, *[""] * (len(table.columns) - 2), f"{ratio:.3f}")
    return Group(f"{suite.name}: {ours} beside {peer}", table)


def _signal_to_noise(suite: Suite, results: Sequence[Result]) -> Group:
    lowest: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        for name, timing in result.timings.items():
            for output, decibels in timing.signal_to_noise.items():
                lowest[name][output] = min(decibels, lowest[name].get(output, math.inf))
    table = _table("contender", *next(iter(lowest.values())))
    for name, outputs in lowest.items():
        table.add_row(name, *(f" {decibels:.1f}" for decibels in outputs.values()))
    return Group(f"{suite.name}: lowest signal to noise, dB", table)


def _left_out(suite: Suite, results: Sequence[Result]) -> Group:
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        for name, reason in result.left_out.items():
            labels[name, reason].append(result.case.label)
    lines = [f"{suite.name}: peers that were not timed"]
    for (name, reason), cases in labels.items():
        where = "" if len(cases) == len(results) else f" at {' and '.join(cases)}"
        lines.append(f"- {name}{where}: {reason}")
    return Group(*lines)


def suite_tables(suite: Suite, results: Sequence[Result]) -> Iterator[RenderableType]:
    shown = set()
    for ours, peer in suite.comparisons:
        # Without its peer, a table is of use only if no other has Octavo's times.
        if ours not in shown or summarize(results, ours, peer):
            shown.add(ours)
            yield _comparison(suite, results, ours, peer)
    if any(timing.signal_to_noise for result in results for timing in result.timings.values()):
        yield _signal_to_noise(suite, results)
    if any(result.left_out for result in results):
        yield _left_out(suite, results)


def ceiling_line(ceiling: Result) -> str:
    if CAST in ceiling.left_out:
        return f"No ceiling was measured. The {CAST}: {ceiling.left_out[CAST]}"
    return f"Ceiling: {ceiling.rate(CAST, GIGABYTES):.0f} GB/s, by a {CAST} from bf16 to FP8"
