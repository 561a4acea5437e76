"""Ties a checkpoint's names to a model's. transformers renames tensors, and stacks experts."""

import copy
import importlib
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_STACKINGS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Place(NamedTuple):
    """Where a checkpoint's tensor goes."""

    key: str
    """In the model's `state_dict`, if the model has a use for it."""
    pattern: str | None = None
    """By which transformers found that the tensor has to be rearranged."""
    expert: int | None = None
    """Set if it only becomes one `part` of this matrix of a stack."""
    part: int = 0
    is_turned: bool = False
    """Whether it is a whole stack whose last two axes are the other way round in the model."""

    def stored_shape(self, shape: Sequence[int]) -> list[int]:
        """Of a whole tensor that has `shape` in the model."""
        return [shape[0], shape[2], shape[1]] if self.is_turned else list(shape)

    @property
    def is_plain(self) -> bool:
        """Whether its elements stay in their order, so that their scales still fit them."""
        return self.pattern is None or self.expert is not None


class Found(NamedTuple):
    name: str
    """In the checkpoint."""
    place: Place


def _turns_if_needed(operations: list[Any]) -> bool:
    """Some models take their stacks either way round, and go by the shape."""
    first, *others = operations
    return not others and getattr(first, "check_dims", False) and {first.dim0, first.dim1} == {1, 2}


def _natural_order(name: str) -> list[tuple[int, str]]:
    return [(len(piece), piece) if piece.isdigit() else (0, piece) for piece in name.split(".")]


class Names:
    def __init__(self, model: Any) -> None:
        self._loading: Any = importlib.import_module("transformers.core_model_loading")
        mapping: Any = importlib.import_module("transformers.conversion_mapping")
        steps = mapping.get_model_conversion_mapping(model)
        self._model = model
        self._renamings = [each for each in steps if isinstance(each, self._loading.WeightRenaming)]
        self._converters = [
            each for each in steps if isinstance(each, self._loading.WeightConverter)
        ]
        self._by_pattern = {
            pattern: each for each in self._converters for pattern in each.source_patterns
        }
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)

    def locate(self, name: str, shape: Sequence[int]) -> Place:
        known = self._model.base_model_prefix, self.state
        key, pattern = self._loading.rename_source_key(
            name, self._renamings, self._converters, *known
        )
        if key not in self.state and name in self.state:
            return Place(name)
        if pattern is None:
            return Place(key)
        converter = self._by_pattern[pattern]
        if key in self.state and _turns_if_needed(converter.operations):
            return Place(key, is_turned=len(shape) == 3 and tuple(shape) != self.state[key].shape)
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        numbers = re.findall(r"\.(\d{1,9})\.", name)
        if steps not in _STACKINGS or not numbers:
            return Place(key, pattern)
        return Place(key, pattern, int(numbers[-1]), converter.source_patterns.index(pattern))

    def rearranged(self, tensors: dict[Found, Tensor]) -> dict[str, Tensor]:
        """What transformers makes of all the tensors whose places have one key."""
        (_, place), first = next(iter(tensors.items()))
        key = place.key
        if place.pattern is None:
            return {key: first.mT if place.is_turned else first}
        converter = copy.deepcopy(self._by_pattern[place.pattern])
        for found in sorted(tensors, key=lambda each: _natural_order(each.name)):
            converter.add_tensor(key, found.name, found.place.pattern, tensors[found])
        results = converter.convert(key, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def to_write(self, keys: list[str]) -> dict[str, list[Found]]:
        """For each key, the names that published checkpoints have, which other readers expect.

        A tensor that is more than renamed or stacked keeps the model's name. transformers reads it.
        """
        outlines = {key: torch.empty(self.state[key].shape, device="meta") for key in keys}
        found = defaultdict(list)
        for name, outline in self._loading.revert_weight_conversion(self._model, outlines).items():
            place = self.locate(name, outline.shape)
            found[place.key].append(Found(name, place))
        return {
            key: found[key]
            if found[key] and all(place.is_plain and not place.is_turned for _, place in found[key])
            else [Found(key, Place(key))]
            for key in keys
        }
