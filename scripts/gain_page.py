"""Makes the tables and the heat map of "Will my model gain?"."""

import argparse
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from files import ROOT, read_json, write_whole
from octavo import _core
from octavo._tools.bench.mixtures import FAMILIES, Sizes
from octavo._tools.bench.suites.grid import FORCED, TAKEN
from svg import picture, text

PAGES = (ROOT / "docs/guide/will-my-model-gain.md",)
HEAT_MAP = ROOT / "docs/results/gain.svg"
TABLE_HEAD = (
    "| tokens a call | smallest square layer | smallest transformer | all of its layers from |"
)
EXPERTS_TABLE_HEAD = (
    "| experts of | experts | top | width | hidden | tokens an expert | tokens a call |"
)
_BASIS = "The model's factors for experts"
TOKENS = (1024, 2048, 4096, 8192, 16384, 32768, 65536)
_WIDTHS = range(16384, 0, -256)
_TOKENS_EACH = range(16384, 0, -32)
_RECIPE = _core.Recipe.rowwise


def _layer_gains(tokens: int, width: int) -> bool:
    return _core.predict_projections(_RECIPE, tokens, width, [width], False, False).gains


def _mlp_gains(tokens: int, width: int) -> bool:
    return _core.predict_gated_mlp(_RECIPE, tokens, width, width * 7 // 2, True).gains


def _every_part_gains(tokens: int, width: int) -> bool:
    widths = [width, width // 4, width // 4]
    attention = _core.predict_projections(_RECIPE, tokens, width, widths, True, False)
    return attention.gains and _mlp_gains(tokens, width) and _layer_gains(tokens, width)


def _least_width(gains: Callable[[int, int], bool], tokens: int) -> str:
    """The smallest width from which on every width gains."""
    gaining = list(itertools.takewhile(lambda width: gains(tokens, width), _WIDTHS))
    return f"{gaining[-1]} wide" if gaining else "none"


def _markdown(head: str, rows: Iterable[Sequence[object]]) -> str:
    rule = ["---"] * (head.count("|") - 1)
    return "".join([f"{head}\n", *(f"| {' | '.join(map(str, row))} |\n" for row in [rule, *rows])])


def table() -> str:
    rules = _layer_gains, _mlp_gains, _every_part_gains
    rows = ([tokens, *(_least_width(rule, tokens) for rule in rules)] for tokens in TOKENS)
    return _markdown(TABLE_HEAD, rows)


def _least_tokens(sizes: Sizes) -> tuple[object, object]:
    """The fewest tokens from which on experts gain: for each expert, and in a call."""
    experts, top, _, width, hidden = sizes

    def gains(each: int) -> bool:
        tokens = each * experts // top
        return _core.predict_experts(_RECIPE, tokens, experts, top, width, hidden, True, True).gains

    gaining = list(itertools.takewhile(gains, _TOKENS_EACH))
    return (gaining[-1], gaining[-1] * experts // top) if gaining else ("none", "none")


def experts_table() -> str:
    def row(name: str, sizes: Sizes) -> Sequence[object]:
        return name, sizes.experts, sizes.top, sizes.width, sizes.hidden, *_least_tokens(sizes)

    return _markdown(EXPERTS_TABLE_HEAD, (row(each.model, each.usual) for each in FAMILIES))


def _basis() -> str:
    if cards := _core.expert_calibration_cards():
        return f"{_BASIS} were fitted on: {', '.join(cards)}."
    return f"{_BASIS} are borrowed from dense layers, and not fitted to measurements of experts."


def with_table(page: str) -> str:
    """The page, with each table replaced by the new one that has the same header."""
    for head, rows in (TABLE_HEAD, table()), (EXPERTS_TABLE_HEAD, experts_table()):
        page = re.sub(rf"{re.escape(head)}\n(\|.*\n)*", rows, page)
    return re.sub(f"{_BASIS}.*", _basis(), page)


class Cell(NamedTuple):
    speedup: float
    taken: bool


class Grid(NamedTuple):
    card: str
    cells: dict[tuple[int, int], Cell]
    """By width and tokens."""


def _parse_grid(document: Any) -> Grid:
    cells = {}
    for case in document["suites"]["grid"]["cases"]:
        tokens, width, out_features = map(int, case["shape"])
        if case["series"] in (TAKEN, FORCED) and width == out_features:
            plain, ours = (case["timings"][n]["median_seconds"] for n in ("bf16", "octavo rowwise"))
            if not (0 < plain < math.inf and 0 < ours < math.inf):
                raise ValueError(f"the times at {case['shape']} aren't positive")
            cells[width, tokens] = Cell(plain / ours, case["series"] == TAKEN)
    if not cells:
        raise ValueError("it has no square layer")
    return Grid(str(document["device"]), cells)


_CELL_WIDTH, _CELL_HEIGHT, _LEFT, _TOP, _BOTTOM = 64, 34, 64, 56, 52
# Distinct with any kind of colour vision, and light enough for black figures.
_LOSS, _GAIN = (240, 150, 70), (80, 160, 230)


def _colour(speedup: float) -> str:
    """White at 1, and strongest at half and at twice the speed."""
    strength = min(abs(math.log2(speedup)), 1)
    channels = (255 + (full - 255) * strength for full in (_GAIN if speedup > 1 else _LOSS))
    return "#" + "".join(f"{round(channel):02x}" for channel in channels)


def heat_map(grid: Grid) -> str:
    widths = sorted({width for width, _ in grid.cells}, reverse=True)
    counts = sorted({tokens for _, tokens in grid.cells})
    xs = {tokens: _LEFT + (index + 0.5) * _CELL_WIDTH for index, tokens in enumerate(counts)}
    ys = {width: _TOP + (index + 0.5) * _CELL_HEIGHT for index, width in enumerate(widths)}
    right = _LEFT + max(len(counts), 8) * _CELL_WIDTH + 8
    bottom = _TOP + len(widths) * _CELL_HEIGHT
    parts = [
        text(right / 2, 20, f"Speed of a square rowwise layer beside bf16, on {grid.card}"),
        text(right / 2, 38, "convert takes the framed ones"),
        text(_LEFT / 2, _TOP - 4, "width"),
        text((xs[counts[0]] + xs[counts[-1]]) / 2, bottom + 40, "tokens"),
        *(text(x, bottom + 18, tokens) for tokens, x in xs.items()),
        *(text(_LEFT / 2, y + 5, width) for width, y in ys.items()),
    ]
    for (width, tokens), cell in sorted(grid.cells.items()):
        x, y = xs[tokens], ys[width]
        frame = ' stroke="black" stroke-width="1.5"' * cell.taken
        parts.append(
            f'<rect x="{x - _CELL_WIDTH / 2 + 2:g}" y="{y - _CELL_HEIGHT / 2 + 2:g}" '
            f'width="{_CELL_WIDTH - 4}" height="{_CELL_HEIGHT - 4}" '
            f'fill="{_colour(cell.speedup)}"{frame}/>{text(x, y + 5, f"{cell.speedup:.2f}")}'
        )
    return picture(right, bottom + _BOTTOM, parts)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    printing = commands.add_parser("table", help="prints the cost model's tables")
    printing.add_argument("--update", action="store_true", help="also in the page")
    drawing = commands.add_parser("heat-map", help="draws what `octavo bench grid --json` printed")
    drawing.add_argument("grid", type=Path, metavar="GRID.json")
    drawing.add_argument("--out", type=Path, default=HEAT_MAP, help="default: the one in docs")
    options = parser.parse_args(arguments)

    if options.command == "heat-map":
        grid = read_json(options.grid, "octavo bench grid --json", _parse_grid)
        write_whole(options.out, heat_map(grid))
        return
    print(table(), experts_table(), sep="\n", end="")
    for page in PAGES if options.update else ():
        write_whole(page, with_table(page.read_text(encoding="utf-8")))


if __name__ == "__main__":
    main()
