"""The two runs side by side, for people and for programs. The plot is ASCII, to suit any log."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from statistics import fmean

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from octavo._tools.train.run import Run

_ROWS = 16
_MAX_COLUMNS = 72
_MIN_COLUMNS = 8
_ROWS_BETWEEN_LABELS = 3

_BF16 = ("o", "cyan")
_FP8 = ("x", "magenta")
_BOTH = ("*", "")
# By whether the bf16 curve and the FP8 curve pass through a cell. They differ without colour too.
_MARKS = {(True, True): _BOTH, (True, False): _BF16, (False, True): _FP8, (False, False): (" ", "")}

# A field of a run, its heading, and how its value is written.
_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "validation_loss": ("Validation loss", "{:.4f}".format),
    "tokens_per_second": ("Tokens a second", "{:,.0f}".format),
    "peak_memory_bytes": ("Peak memory", lambda size: f"{size / 2**20:,.0f} MiB"),
}


def _resample(losses: Sequence[float], columns: int) -> list[float]:
    """The mean of each column's steps. With fewer steps than columns, a step fills several."""
    starts = [column * len(losses) // columns for column in range(columns + 1)]
    return [fmean(losses[start : max(end, start + 1)]) for start, end in pairwise(starts)]


def plot_losses(bf16: Sequence[float], fp8: Sequence[float], width: int) -> Text:
    """Two curves of one length, in at most `width` characters a line. Empty if that is too few."""
    label_width = len(f"{max(*bf16, *fp8):.2f}")
    columns = min(_MAX_COLUMNS, width - label_width - len(" |"))
    if columns < _MIN_COLUMNS:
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


@dataclass(frozen=True)
class Comparison:
    bf16: Run
    fp8: Run

    def _ratio(self, measure: str) -> float | None:
        """FP8's value over bf16's, unless that is zero or wasn't measured."""
        baseline = getattr(self.bf16, measure)
        return getattr(self.fp8, measure) / baseline if baseline else None

    def as_json(self) -> dict[str, object]:
        return {"runs": asdict(self), "ratios": {name: self._ratio(name) for name in _MEASURES}}

    def _table(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        # Cutting a cell short would drop digits, and print an ellipsis that ASCII lacks.
        table.add_column(overflow="fold")
        for heading in ("bf16", "FP8", "FP8 / bf16"):
            table.add_column(heading, justify="right", overflow="fold")
        for measure, (heading, write) in _MEASURES.items():
            values = getattr(self.bf16, measure), getattr(self.fp8, measure)
            ratio = self._ratio(measure)
            table.add_row(
                heading,
                *("not measured" if value is None else write(value) for value in values),
                "" if ratio is None else f"{ratio:.3f}",
            )
        if dropped := self.fp8.dropped_share:
            table.add_row("Dropped share", "", f"{dropped.overall:.2%}", "")
            for number, share in enumerate(dropped.layers, 1):
                table.add_row(f"  in layer {number}", "", f"{share:.2%}", "")
        if products := self.fp8.products:
            count = f"{products.rewritten} of {products.of_linear_layers}"
            table.add_row("Products rewritten", "", count, "")
        return table

    def __rich_console__(self, _console: Console, options: ConsoleOptions) -> RenderResult:
        yield plot_losses(self.bf16.training_losses, self.fp8.training_losses, options.max_width)
        yield ""
        yield self._table()
