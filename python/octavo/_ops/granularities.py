"""Which elements share a scale, as users write it and as the core names it."""

from collections.abc import Sequence

from octavo import _core
from octavo._bridge.checks import one_of

Granularity = str | tuple[int, int]

_TILE = 128
_NAMES: dict[Granularity, str] = {
    "tensor": "tensor",
    "row": "row",
    "column": "column",
    (1, _TILE): "row_tile",
    (_TILE, 1): "column_tile",
    (_TILE, _TILE): "block",
}
BY_NAME = {name: granularity for granularity, name in _NAMES.items()}
IN_CORE = dict(_core.Granularity.__members__)


def name_of(operation: str, granularity: Granularity) -> str:
    """The name under which a granularity passes through an operator."""
    given = tuple(granularity) if isinstance(granularity, list | tuple) else granularity
    if isinstance(given, str | tuple):
        # A linear search, because the user's value may not be hashable.
        for known, name in _NAMES.items():
            if given == known:
                return name
    raise ValueError(
        f"octavo.{operation}: granularity is {granularity!r}, but must be {one_of(tuple(_NAMES))}"
    )


def transposed(granularity: Granularity) -> Granularity:
    if isinstance(granularity, tuple):
        return granularity[1], granularity[0]
    return {"row": "column", "column": "row"}.get(granularity, granularity)


def scale_shape(shape: Sequence[int], granularity: Granularity) -> tuple[int, ...]:
    *leading, rows, columns = shape
    if isinstance(granularity, tuple):
        height, width = granularity
        return (*leading, (rows + height - 1) // height, (columns + width - 1) // width)
    if granularity == "tensor":
        return ()
    return (*leading, rows, 1) if granularity == "row" else (*leading, 1, columns)
