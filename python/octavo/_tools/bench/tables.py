"""Formats results as tables for the terminal."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table

from octavo._bridge.printable import printable
from octavo._tools.bench.ceiling import CAST, ceiling_rate
from octavo._tools.bench.results import (
    FASTEST,
    LARGE_ELEMENTS,
    Result,
    Timing,
    octavo_names,
    summarize,
    worst_share,
)
from octavo._tools.bench.suite import GIGABYTES, Series, Suite, Unit, words

_ABSENT = "-"
_YARDSTICK = "bf16 eager"


def _figure(value: float) -> str:
    """Formats a number with at least three significant digits, and no exponent."""
    return f"{value:.{max(2 - math.floor(math.log10(value)), 0)}f}"


def _table(first: str, *others: str) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, padding=0)
    table.add_column(first, overflow="fold")
    for header in others:
        table.add_column(f" {header}", justify="right", overflow="fold")
    return table


def _entered(results: Sequence[Result], name: str) -> list[Result]:
    return [result for result in results if name in result.timings or name in result.left_out]


def _speed(result: Result, name: str, unit: Unit) -> tuple[str, str]:
    name = result.resolve(name)
    if name not in result.timings:
        return _ABSENT, _ABSENT
    return _figure(result.timings[name].median * 1e6), _figure(result.rate(name, unit))


def _spread(result: Result, *names: str) -> str:
    timed = (name for name in map(result.resolve, names) if name in result.timings)
    return f"{max(result.timings[name].spread for name in timed):.1%}"


def _ratio(result: Result, ours: str, peer: str) -> str:
    ratio = result.ratio(ours, peer)
    return _ABSENT if ratio is None else f"{ratio:.3f}"


def _shares(axes: str, results: Sequence[Result], ours: str, ceiling: float | None) -> Table:
    """A line for each shape, with the dtypes side by side. Without a ceiling it has rates."""
    by_dtype: dict[str | None, list[Result]] = defaultdict(list)
    for result in results:
        by_dtype[result.case.dtype_name].append(result)
    second = "share" if ceiling else GIGABYTES.name
    firsts = (f" {words(dtype, 'us')}" for dtype in by_dtype)
    table = _table(axes, *(text for first in firsts for text in (first, second)))
    for line in zip(*by_dtype.values(), strict=True):
        cells = []
        for result in line:
            microseconds, rate = _speed(result, ours, GIGABYTES)
            cells += [microseconds, f" {result.share(ours, ceiling):.1%}" if ceiling else rate]
        table.add_row(line[0].case.label_without_dtype, *cells)
    if ceiling and worst_share(results, ours, ceiling) and table.row_count > 1:
        worst = (worst_share(column, ours, ceiling) for column in by_dtype.values())
        cells = [text for share in worst for text in ("", f"{share:.1%}")]
        table.add_section()
        table.add_row(f"worst from {LARGE_ELEMENTS // 10**6}M", *cells)
    return table


def _comparison(axes: str, unit: Unit, results: Sequence[Result], ours: str, peer: str) -> Table:
    table = _table(axes, "octavo us", unit.name, "peer us", unit.name, "spread", "ratio")
    for result in results:
        table.add_row(
            result.case.label,
            *_speed(result, ours, unit),
            *_speed(result, peer, unit),
            _spread(result, ours, peer),
            _ratio(result, ours, peer),
        )
    if summary := summarize(results, ours, peer):
        table.add_section()
        for label, ratio in zip(("geometric mean", "worst"), summary, strict=True):
            table.add_row(label, *[""] * (len(table.columns) - 2), f"{ratio:.3f}")
    return table


def _standings(unit: Unit, result: Result, comparisons: Sequence[tuple[str, str]]) -> Table:
    """A line for each of Octavo's contenders, then one for each peer that ran beside it."""
    table = _table(result.case.label, "us", unit.name, "spread", "octavo's ratio")
    for ours in octavo_names([result]):
        table.add_row(ours, *_speed(result, ours, unit), _spread(result, ours), "")
        for peer in (peer for each, peer in comparisons if each == ours):
            if result.ratio(ours, peer) is not None:
                cells = _spread(result, peer), _ratio(result, ours, peer)
                table.add_row(peer, *_speed(result, peer, unit), *cells)
    return table


def _gibibytes(size: int | None) -> str:
    return _ABSENT if size is None else _figure(size / 2**30)


def _steps(unit: Unit, result: Result) -> Table:
    """A line for each contender, with its speed beside eager bf16's and the fastest peer's."""
    columns = "ms", unit.name, "spread", "beside\n bf16", "beside\n fastest", "peak\n GiB"
    table = _table(result.case.label, *columns, "advise:\n speed", "\n GiB")
    yardstick = result.predicted.get(_YARDSTICK)
    for name, timing in result.timings.items():
        own = result.predicted.get(name)
        table.add_row(
            name,
            f" {_figure(timing.median * 1e3)}",
            _figure(result.rate(name, unit)),
            _spread(result, name),
            _ratio(result, name, _YARDSTICK),
            _ratio(result, name, FASTEST),
            _gibibytes(timing.peak_bytes),
            f"{yardstick.seconds / own.seconds:.2f}" if own and yardstick else _ABSENT,
            _gibibytes(own.peak_bytes if own else None),
        )
    return table


def _peaks(title: str, axes: str, results: Sequence[Result]) -> Group:
    names = dict.fromkeys(name for result in results for name in result.timings)
    table = _table(axes, *names)
    for result in results:
        peaks = {name: timing.peak_bytes for name, timing in result.timings.items()}
        table.add_row(result.case.label, *(_gibibytes(peaks.get(name)) for name in names))
    return Group(f"{title}: GiB beyond the inputs and gradients", table)


def _predictions(axes: str, unit: Unit, results: Sequence[Result], ours: str, peer: str) -> Table:
    table = _table(axes, "octavo us", "peer us", "spread", "ratio", "predicted")
    for result in results:
        table.add_row(
            result.case.label,
            *(_speed(result, name, unit)[0] for name in (ours, peer)),
            _spread(result, ours, peer),
            _ratio(result, ours, peer),
            f"{result.case.predicted_ratio:.2f}",
        )
    return table


def _signal_to_noise(title: str, results: Sequence[Result]) -> Group:
    lowest: dict[str, dict[str, float]] = defaultdict(dict)
    for result in results:
        for name, timing in result.timings.items():
            for output, decibels in timing.signal_to_noise.items():
                lowest[name][output] = min(decibels, lowest[name].get(output, math.inf))
    table = _table("contender", *next(iter(lowest.values())))
    for name, outputs in lowest.items():
        table.add_row(name, *(f" {decibels:.1f}" for decibels in outputs.values()))
    return Group(f"{title}: lowest signal to noise, dB", table)


def _saved_memory(title: str, axes: str, results: Sequence[Result]) -> Group:
    """The table of saved memory. Its columns are the cases or the contenders, if fewer."""
    names = dict.fromkeys(name for result in results for name in result.timings)
    baseline = next((name for name in names if name.startswith("bf16")), "bf16")

    def cells(result: Result, name: str) -> tuple[str, str]:
        saved = {each: timing.saved_bytes for each, timing in result.timings.items()}
        own, plain = saved.get(name), saved.get(baseline)
        share = f" {own / plain:.3f}" if own and plain else _ABSENT
        return _figure(own / 2**20) if own else _ABSENT, share

    if len(results) > len(names):
        table = _table(axes, *(text for name in names for text in (name, "")))
        for result in results:
            table.add_row(result.case.label, *(t for name in names for t in cells(result, name)))
    else:
        table = _table("contender", *(text for each in results for text in (each.case.label, "")))
        for name in names:
            table.add_row(name, *(text for result in results for text in cells(result, name)))
    return Group(f"{title}: MiB saved for backward, and its share of {baseline}'s", table)


def _left_out(title: str, results: Sequence[Result]) -> Group:
    labels: dict[tuple[str, str], list[str]] = defaultdict(list)
    for result in results:
        for name, reason in result.left_out.items():
            labels[name, reason].append(result.case.label)
    ours = octavo_names(results)
    who = "contenders" if any(name in ours for name, _ in labels) else "peers"
    lines = [f"{title}: {who} that were not timed"]
    for (name, reason), cases in labels.items():
        where = "" if len(cases) == len(_entered(results, name)) else f" at {' and '.join(cases)}"
        lines.append(printable(f"- {name}{where}: {reason}", "utf-8"))
    return Group(*lines)


def series_tables(
    suite: Suite, series: Series, results: Sequence[Result], ceiling: float | None
) -> Iterator[RenderableType]:
    title, axes = words(suite.name, series.name), ",".join(series.axes)
    shown = set()
    if series.memory_bound:
        for ours in octavo_names(results):
            shown.add(ours)
            yield Group(f"{title}: {ours}", _shares(axes, results, ours, ceiling))
    unit = suite.unit_of(series)
    if series.runs_apart:
        yield Group(title, *(_steps(unit, result) for result in results))
    elif series.has_one_table:
        yield Group(title, *(_standings(unit, result, series.comparisons) for result in results))
    for ours, peer in () if series.has_one_table or series.runs_apart else series.comparisons:
        entered = _entered(results, ours)
        # Without its peer, a table is of use only if no other has Octavo's times.
        if entered and (ours not in shown or summarize(results, ours, peer)):
            shown.add(ours)
            tabulate = _predictions if entered[0].case.predicted_ratio else _comparison
            rows = _entered(entered, peer) or entered
            table = tabulate(axes, unit, rows, ours, peer)
            yield Group(f"{title}: {ours} beside {peer}", table)
    timings = [timing for result in results for timing in result.timings.values()]
    if saving := [each for each in results if any(t.saved_bytes for t in each.timings.values())]:
        yield _saved_memory(title, axes, saving)
    if not series.runs_apart and any(timing.peak_bytes for timing in timings):
        yield _peaks(title, axes, results)
    if any(timing.signal_to_noise for timing in timings):
        yield _signal_to_noise(title, results)
    if any(result.left_out for result in results):
        yield _left_out(title, results)


def timing_line(name: str, timing: Timing) -> str:
    saved = f"and {_figure(timing.saved_bytes / 2**20)} MiB" if timing.saved_bytes else None
    peak = f"with a peak of {_gibibytes(timing.peak_bytes)} GiB" if timing.peak_bytes else None
    return words(name, f"{_figure(timing.median * 1e6)} us", saved, peak)


def result_line(result: Result) -> str:
    """A case's medians, for a run that may be stopped before it prints its tables."""
    return ", ".join(timing_line(*item) for item in result.timings.items())


def ceiling_line(ceiling: Result) -> str:
    if CAST in ceiling.left_out:
        return f"No ceiling was measured. The {CAST}: {ceiling.left_out[CAST]}"
    return f"Ceiling: {ceiling_rate(ceiling):.0f} GB/s, by a {CAST} from bf16 to FP8"
