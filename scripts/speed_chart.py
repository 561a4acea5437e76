"""Draws the README's chart from the first table of docs/results/speed.md."""

import argparse
import re
from collections.abc import Iterator

from files import ROOT, fail, write_whole
from svg import picture, text

PAGE = ROOT / "docs/results/speed.md"
CHART = ROOT / "docs/results/speed.svg"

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


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    write_whole(CHART, chart(PAGE.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
