"""Draws the README's chart from the first table of docs/results/speed.md, or of whole steps."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from files import ROOT, fail, read_json, write_whole
from svg import picture, text

PAGE = ROOT / "docs/results/speed.md"
CHART = ROOT / "docs/results/speed.svg"
STEP_CHART = ROOT / "docs/results/step.svg"

Ratios = dict[str, float]

# The contender, its mode, its milliseconds and its ratio at 8B widths.
_ROW = re.compile(r"^\| ([^|,]+), (eager|compiled) \| [\d.]+ \| (\d+\.\d+) \|", re.MULTILINE)
_CARD = re.compile(r"The card is an (NVIDIA \w+)")
_TITLES = {"eager": "Eager", "compiled": "With torch.compile"}
_PANEL_WIDTH, _LABEL_WIDTH, _LONGEST_BAR, _ROW_HEIGHT, _TOP = 370, 140, 185, 24, 56
_OURS, _PEERS = "#2f7fd0", "#b4b9c0"


def read_ratios(page: str) -> dict[str, Ratios]:
    """By mode, then by contender."""
    modes: dict[str, Ratios] = {}
    for name, mode, ratio in _ROW.findall(page):
        modes.setdefault(mode, {})[name.replace("`", "")] = float(ratio)
    return modes


def _panel(left: int, title: str, ratios: Ratios, largest: float) -> Iterator[str]:
    start = left + _LABEL_WIDTH
    yield text(start, _TOP - 8, title, "start")
    for row, (name, ratio) in enumerate(ratios.items()):
        top, length = _TOP + row * _ROW_HEIGHT, round(_LONGEST_BAR * ratio / largest)
        colour = _OURS if name == "Octavo" else _PEERS
        yield text(start - 8, top + 14, name, "end")
        yield f'<rect x="{start}" y="{top}" width="{length}" height="18" fill="{colour}"/>'
        yield text(start + length + 6, top + 14, f"{ratio:.2f}×", "start")


def chart(page: str) -> str:
    modes, card = read_ratios(page), _CARD.search(page)
    if not modes or not card:
        fail(f"{PAGE.name} has no table of eager and compiled contenders, or names no card")
    largest = max(max(ratios.values()) for ratios in modes.values())
    width = _PANEL_WIDTH * len(modes) + 16
    title = f"Two Llama 8B layers, forward and backward, on an {card[1]}: speed beside eager bf16"
    parts = [text(width / 2, 20, title)]
    for index, (mode, ratios) in enumerate(modes.items()):
        parts += _panel(index * _PANEL_WIDTH, _TITLES[mode], ratios, largest)
    return picture(width, _TOP + _ROW_HEIGHT * max(map(len, modes.values())) + 6, parts)


class Step(NamedTuple):
    seconds: float
    peak_bytes: float


class Steps(NamedTuple):
    card: str
    cases: dict[str, dict[str, Step]]
    """By model and batch, then by contender."""


def _parse_steps(document: Any) -> Steps:
    if document["emulated"]:
        raise ValueError("its times are a CPU's, and say nothing about a GPU")
    cases: dict[str, dict[str, Step]] = {}
    for case in document["suites"]["step"]["cases"]:
        if case["unit"] != "tokens/s":
            continue
        steps = cases.setdefault(f"{case['series']}, {' × '.join(map(str, case['shape']))}", {})
        for name, timing in dict(case["timings"]).items():
            steps[name] = Step(timing["median_seconds"], timing["peak_bytes"])
            if not all(0 < figure < math.inf for figure in steps[name]):
                raise ValueError(f"the time or the peak of {name} isn't positive")
    return Steps(str(document["device"]), cases)


def read_steps(files: Sequence[Path]) -> Steps:
    """A later file adds to the earlier ones, and replaces what they have of the same contender."""
    runs = [read_json(file, "octavo bench step --json", _parse_steps) for file in files]
    if len(cards := {run.card for run in runs}) > 1:
        fail(f"the files are of {' and '.join(sorted(cards))}, but must be of one card")
    cases: dict[str, dict[str, Step]] = {}
    for run in runs:
        for label, steps in run.cases.items():
            cases.setdefault(label, {}).update(steps)
    return Steps(runs[0].card, cases)


_STEP_LABEL_WIDTH, _STEP_PANEL_WIDTH, _STEP_BAR, _STEP_BAR_HEIGHT = 190, 350, 170, 15
_STEP_GROUP_HEIGHT = 2 * _STEP_BAR_HEIGHT + 14


def _pair(left: int, top: int, bars: Sequence[tuple[float, str]]) -> Iterator[str]:
    """Octavo's bar and a peer's below it, each with its share of the longest and its label."""
    for row, ((share, label), colour) in enumerate(zip(bars, (_OURS, _PEERS), strict=True)):
        y, length = top + row * (_STEP_BAR_HEIGHT + 1), round(_STEP_BAR * share)
        size = f'width="{length}" height="{_STEP_BAR_HEIGHT}"'
        yield f'<rect x="{left}" y="{y}" {size} fill="{colour}"/>'
        yield text(left + length + 6, y + 12, label, "start")


def _shortest_eager(steps: dict[str, Step]) -> str | None:
    """Octavo with the fewest options."""
    ours = (name for name in steps if name.startswith("octavo") and name.endswith("eager"))
    return min(ours, key=len, default=None)


def step_chart(measured: Steps) -> str:
    """For each model, eager Octavo beside the fastest peer and beside the leanest."""
    rows = []
    for label, steps in measured.cases.items():
        peers = {name: step for name, step in steps.items() if not name.startswith("octavo")}
        if peers and (ours := _shortest_eager(steps)):
            fastest = min(peers, key=lambda name: steps[name].seconds)
            leanest = min(peers, key=lambda name: steps[name].peak_bytes)
            ratio = steps[fastest].seconds / steps[ours].seconds
            peaks = steps[ours].peak_bytes, steps[leanest].peak_bytes
            rows.append((label, ours.removesuffix(" eager"), fastest, ratio, leanest, peaks))
    if not rows:
        fail("no model has the times of both eager Octavo and a peer")
    most_ratio = max(1, *(ratio for _, _, _, ratio, _, _ in rows))
    most_bytes = max(max(peaks) for *_, peaks in rows)
    left, right = _STEP_LABEL_WIDTH, _STEP_LABEL_WIDTH + _STEP_PANEL_WIDTH
    width = right + _STEP_PANEL_WIDTH
    parts = [
        text(width / 2, 20, f"A whole training step on an {measured.card}, with Octavo uncompiled"),
        text(left, _TOP - 8, "Speed beside the fastest peer", "start"),
        text(right, _TOP - 8, "Peak GiB beside the leanest peer", "start"),
    ]
    for index, (label, ours, fastest, ratio, leanest, peaks) in enumerate(rows):
        top = _TOP + index * _STEP_GROUP_HEIGHT
        speeds = [(ratio / most_ratio, f"{ratio:.2f}× {ours}"), (1 / most_ratio, fastest)]
        named = zip(peaks, (ours, leanest), strict=True)
        sizes = [(peak / most_bytes, f"{peak / 2**30:.1f} {name}") for peak, name in named]
        parts.append(text(left - 8, top + _STEP_BAR_HEIGHT + 5, label, "end"))
        parts += [*_pair(left, top, speeds), *_pair(right, top, sizes)]
    return picture(width, _TOP + len(rows) * _STEP_GROUP_HEIGHT, parts)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "steps", type=Path, nargs="*", metavar="STEP.json", help="from `octavo bench step`"
    )
    parser.add_argument("--out", type=Path, help="default: speed.svg, or step.svg beside it")
    options = parser.parse_args(arguments)
    if options.steps:
        write_whole(options.out or STEP_CHART, step_chart(read_steps(options.steps)))
    else:
        write_whole(options.out or CHART, chart(PAGE.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
