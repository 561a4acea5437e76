"""Draws two loss curves in ASCII, so that any terminal or log can show them."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean

from rich.text import Text

_ROWS = 16
_MOST_COLUMNS = 72
_LEAST_COLUMNS = 8
_ROWS_BETWEEN_LABELS = 3

_BF16 = ("o", "cyan")
_FP8 = ("x", "magenta")
_BOTH = ("*", "")
# By whether the bf16 curve and the FP8 curve pass through a cell. They differ without colour too.
_MARKS = {(True, True): _BOTH, (True, False): _BF16, (False, True): _FP8, (False, False): (" ", "")}


def _resample(losses: Sequence[float], columns: int) -> list[float]:
    """The mean of each column's steps. With fewer steps than columns, a step fills several."""
    starts = [column * len(losses) // columns for column in range(columns + 1)]
    return [fmean(losses[start : max(end, start + 1)]) for start, end in pairwise(starts)]


def plot_losses(bf16: Sequence[float], fp8: Sequence[float], width: int) -> Text:
    """Two curves of one length, in at most `width` characters a line. Empty if that is too few."""
    label_width = len(f"{max(*bf16, *fp8):.2f}")
    columns = min(_MOST_COLUMNS, width - label_width - len(" |"))
    if columns < _LEAST_COLUMNS:
        return Text()
    curves = _resample(bf16, columns), _resample(fp8, columns)
    top = max(map(max, curves))
    row_height = (top - min(map(min, curves))) / (_ROWS - 1)
    bf16_rows, fp8_rows = (
        [round((top - loss) / row_height) if row_height else 0 for loss in curve]
        for curve in curves
    )

    plot = Text.assemble("Training loss: ", _BF16, " bf16, ", _FP8, " FP8, ", _BOTH, " both\n")
    for row in range(_ROWS if row_height else 1):
        label = f"{abs(top - row * row_height):.2f}" if row % _ROWS_BETWEEN_LABELS == 0 else ""
        cells = (_MARKS[a == row, b == row] for a, b in zip(bf16_rows, fp8_rows, strict=True))
        line = Text.assemble(f"{label:>{label_width}} |", *cells)
        line.rstrip()
        plot.append(line).append("\n")
    margin = " " * label_width
    plot.append(f"{margin} +{'-' * columns}\n")
    plot.append(f"{margin}  1{f'step {len(bf16)}':>{columns - 1}}")
    return plot
