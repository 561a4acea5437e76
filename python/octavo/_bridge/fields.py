"""Flattens a NamedTuple into the arguments of an operator or autograd, and unflattens it."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple, get_args, get_origin

import torch
from torch import Tensor

Flat = tuple[Any, ...]

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    torch.dtype: "ScalarType",
    bool: "bool",
    float: "float",
    str: "str",
    int: "int",
    tuple[float, ...]: "float[]",
}


class Slot(NamedTuple):
    """One flat argument."""

    field: str
    type: str
    """As a schema spells it."""
    member: int | None = None
    """Its place in its field, if that is a tuple. Autograd takes no list with a gap in it."""

    @property
    def name(self) -> str:
        return self.field if self.member is None else f"{self.field}_{self.member}"

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")


def _schema_type(annotation: Any) -> str:
    kind, *optional = (annotation,) if annotation in _SCHEMA_TYPES else get_args(annotation)
    return _SCHEMA_TYPES[kind] + "?" * len(optional)


class Fields:
    """Each field is a tensor or an option, either of which may be optional, or a tuple of such.

    A `tuple[float, ...]` is one option, of any length.
    """

    def __init__(self, kind: Any) -> None:
        self.slots: list[Slot] = []
        places: list[int | slice] = []
        for field, annotation in kind.__annotations__.items():
            start = len(self.slots)
            if get_origin(annotation) is tuple and annotation not in _SCHEMA_TYPES:
                members = enumerate(get_args(annotation))
                self.slots += [Slot(field, _schema_type(each), i) for i, each in members]
                places.append(slice(start, len(self.slots)))
            else:
                self.slots.append(Slot(field, _schema_type(annotation)))
                places.append(start)
        self._tuples = [i for i, place in enumerate(places) if type(place) is slice]
        make, pick = partial(tuple.__new__, kind), itemgetter(*places)
        self.nest: Callable[[Sequence[Any]], Any] = (
            (lambda flat: make(pick(flat))) if self._tuples else make
        )

    def flatten(self, nested: Flat) -> Flat:
        flat: Flat = ()
        fields, start = tuple(nested), 0
        for i in self._tuples:
            flat += fields[start:i] + fields[i]
            start = i + 1
        return flat + fields[start:]


def picker(places: Sequence[int]) -> Callable[[Flat], Flat]:
    """Takes the items at these places out of a tuple."""
    return itemgetter(*places) if len(places) > 1 else lambda flat: tuple([flat[i] for i in places])


def spreader(places: Sequence[int], count: int) -> Callable[[Flat], Flat]:
    """Undoes `picker` for a tuple of `count` items. It takes one more, for the other places."""
    return picker([places.index(i) if i in places else -1 for i in range(count)])
