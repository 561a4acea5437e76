"""The two runs side by side, for people and for programs."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table

from octavo._train.plot import plot_losses
from octavo._train.run import Run

# A field of a run, its heading, and how its value is written.
_MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "validation_loss": ("Validation loss", "{:.4f}".format),
    "tokens_per_second": ("Tokens a second", "{:,.0f}".format),
    "peak_memory_bytes": ("Peak memory", lambda size: f"{size / 2**20:,.0f} MiB"),
}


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
