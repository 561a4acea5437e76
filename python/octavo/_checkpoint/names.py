"""Ties a checkpoint's names to a model's. transformers renames tensors, and stacks experts."""

import copy
import importlib
import re
from collections import defaultdict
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

    @property
    def is_plain(self) -> bool:
        """Whether its elements stay in their order, so that their scales still fit them."""
        return self.pattern is None or self.expert is not None


def natural_order(name: str) -> list[tuple[int, str]]:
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

    def locate(self, name: str) -> Place:
        known = self._model.base_model_prefix, self.state
        key, pattern = self._loading.rename_source_key(
            name, self._renamings, self._converters, *known
        )
        if key not in self.state and name in self.state:
            return Place(name)
        if pattern is None:
            return Place(key)
        converter = self._by_pattern[pattern]
        steps = [(type(each).__name__, getattr(each, "dim", None)) for each in converter.operations]
        numbers = re.findall(r"\.(\d{1,9})\.", name)
        if steps not in _STACKINGS or not numbers:
            return Place(key, pattern)
        return Place(key, pattern, int(numbers[-1]), converter.source_patterns.index(pattern))

    def rearranged(self, sources: list[tuple[str, Place, Tensor]]) -> dict[str, Tensor]:
        """What transformers makes of all the tensors whose places have one key."""
        _, (key, pattern, *_), first = sources[0]
        if pattern is None:
            return {key: first}
        converter = copy.deepcopy(self._by_pattern[pattern])
        for name, place, tensor in sorted(sources, key=lambda each: natural_order(each[0])):
            converter.add_tensor(key, name, place.pattern, tensor)
        results = converter.convert(key, model=self._model, config=self._model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def to_write(self, keys: list[str]) -> dict[str, list[tuple[str, Place]]]:
        """For each key, the names that published checkpoints have, which other readers expect.

        A tensor that is more than renamed or stacked keeps the model's name. transformers reads it.
        """
        outlines = {key: torch.empty(self.state[key].shape, device="meta") for key in keys}
        found = defaultdict(list)
        for name in self._loading.revert_weight_conversion(self._model, outlines):
            place = self.locate(name)
            found[place.key].append((name, place))
        return {
            key: found[key]
            if found[key] and all(place.is_plain for _, place in found[key])
            else [(key, Place(key))]
            for key in keys
        }
