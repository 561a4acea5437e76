"""What became of each product, for people and for programs."""

from dataclasses import dataclass
from pathlib import PurePath

from octavo._bridge.printable import printable, table


@dataclass(frozen=True)
class Row:
    operator: str
    """As PyTorch lowered it, such as "addmm" for a linear layer with a bias."""
    backward: bool
    shapes: tuple[tuple[int | str, ...], ...]
    """Of the two operands. A size that may change is given by PyTorch's name for it."""
    source: str | None
    """Such as "/src/model.py:12". A backward product has the line of its forward one."""
    has_fp8_operand: bool
    rewritten: bool
    reason: str
    """Why it was left alone. Empty if it wasn't."""
    fusions: tuple[str, ...]


def _cells(row: Row) -> dict[str, str]:
    shapes = (f"[{', '.join(map(str, shape))}]" for shape in row.shapes)
    fusions = f", with {', '.join(row.fusions)}" if row.fusions else ""
    cells = {
        "pass": "backward" if row.backward else "forward",
        "product": f"{row.operator} {' x '.join(shapes)}",
        "source": PurePath(row.source or "").name,
        "rewritten": f"yes{fusions}" if row.rewritten else f"no: {row.reason}",
    }
    return {heading: printable(cell, "utf-8") for heading, cell in cells.items()}


class Report(tuple[Row, ...]):
    """A row for each product, in the order of the graph."""

    __slots__ = ()

    def __repr__(self) -> str:
        if not self:
            return "No products."
        count = sum(row.rewritten for row in self)
        lines = table([_cells(row) for row in self])
        return "\n".join([*lines, "", f"Products rewritten: {count} of {len(self)}."])


def complaint(operation: str, report: Report) -> str | None:
    """About the products that have FP8 operands, and that still run in a wider dtype."""
    missed = [row for row in report if row.has_fp8_operand and not row.rewritten]
    if not missed:
        return None
    subject = "a product" if len(missed) == 1 else f"{len(missed)} products"
    # The layers of a model mostly miss in the same way.
    lines = table([_cells(row) for row in dict.fromkeys(missed)])
    return "\n  ".join([f"{operation} can't run {subject} with FP8 operands in FP8:", *lines])
