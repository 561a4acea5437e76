"""Ties a checkpoint's names to a model's. transformers renames tensors, and stacks experts."""

import copy
import importlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo._models import transformers_internals as internals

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
    is_transposed: bool = False
    """Whether it is a whole stack whose last two axes are swapped in the model."""

    @property
    def is_plain(self) -> bool:
        """Whether its elements stay in their order, so that their scales still fit them."""
        return self.pattern is None or self.expert is not None


class Found(NamedTuple):
    name: str
    """In the checkpoint."""
    place: Place


def module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _transposes_if_needed(operations: list[Any]) -> bool:
    """Some models take their stacks in either layout, and tell which by the shape."""
    first, *others = operations
    return not others and getattr(first, "check_dims", False) and {first.dim0, first.dim1} == {1, 2}


def _natural_order(name: str) -> list[tuple[int, str]]:
    return [(len(piece), piece) if piece.isdigit() else (0, piece) for piece in name.split(".")]


class Names:
    def __init__(self, model: Any) -> None:
        self._loading: Any = importlib.import_module(internals.LOADING)
        self._mapping: Any = importlib.import_module(internals.CONVERSION_MAPPING)
        self._steps = steps = self._mapping.get_model_conversion_mapping(model)
        self.model = model
        self._renamings = [each for each in steps if isinstance(each, self._loading.WeightRenaming)]
        self._converters = [
            each for each in steps if isinstance(each, self._loading.WeightConverter)
        ]
        self._by_pattern = {
            pattern: each for each in self._converters for pattern in each.source_patterns
        }
        self.modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self.state: dict[str, Tensor] = model.state_dict(keep_vars=True)

    def locate(self, name: str, shape: Sequence[int]) -> Place:
        known = self.model.base_model_prefix, self.state
        key, pattern = self._loading.rename_source_key(
            name, self._renamings, self._converters, *known
        )
        if key not in self.state and name in self.state:
            return Place(name)
        if pattern is None:
            return Place(key)
        converter = self._by_pattern[pattern]
        if key in self.state and _transposes_if_needed(converter.operations):
            return Place(
                key, is_transposed=len(shape) == 3 and tuple(shape) != self.state[key].shape
            )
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
            return {key: first.mT if place.is_transposed else first}
        converter = copy.deepcopy(self._by_pattern[place.pattern])
        for found in sorted(tensors, key=lambda each: _natural_order(each.name)):
            converter.add_tensor(key, found.name, found.place.pattern, tensors[found])
        results = converter.convert(key, model=self.model, config=self.model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in results.items()}

    def remember(self) -> None:
        """Has the model keep the steps that `locate` took, as after `from_pretrained`."""
        # transformers 5.4 doesn't track them. Then `published` takes the usual steps.
        if hasattr(self._loading.WeightRenaming, "was_used"):
            used = [each for each in self._steps if each.was_used()]
            internals.set_weight_conversions(self.model, used)

    def tied_keys(self) -> dict[str, str]:
        """Each key that a reader ties again, with the one that it is tied to."""
        tied = getattr(self.model, "all_tied_weights_keys", None) or {}
        return {
            key: source
            for key, source in tied.items()
            if self.state.get(key) is self.state.get(source)
        }

    def stays_in_float32(self, layer: str) -> bool:
        """Whether transformers leaves the layer alone when it swaps in its FP8 layers."""
        patterns = internals.kept_in_float32(self.model)
        return any(re.match(each, layer) or layer.endswith(each) for each in patterns)

    def split_weights(self) -> list[str]:
        """For each stored weight that transformers makes several of, a pattern for the first."""
        return [
            each.target_patterns[0]
            for each in self._converters
            if len(each.target_patterns) > 1 and each.source_patterns[0].endswith(".weight")
        ]

    def has_place_for_scale(self, found: Found) -> bool:
        """Whether a scale that is named after the weight gets renamed along with it."""
        name, place = found
        if not name.endswith(".weight"):
            return False
        if name == place.key or place.expert is not None:
            return True
        # Only a key of the model gains or loses the base model's prefix.
        actual, wanted = self.locate(f"{name}_scale", ()).key, f"{place.key}_scale"
        return actual.endswith(wanted) or wanted.endswith(actual)

    def is_renamed(self, layer: str) -> bool:
        """Whether transformers, which renames a config's list of layers, would change this name."""
        key = f"{layer}.weight"
        return bool(self._loading.rename_source_key(key, self._renamings, [])[0] != key)

    def is_taken_for_scale(self, found: Found) -> bool:
        """In the format 'fp8', transformers renames `x.scale` as if it were that of `x.weight`."""
        name, place = found
        has_weight = name.endswith(".scale") and f"{module_of(name)}.weight" in self.state
        return ".scale" in name and place.key in self.state and (name != place.key or has_weight)

    def is_published_transposed(self, key: str) -> bool:
        """Whether checkpoints have this stack's last two axes swapped."""
        return self.locate(key, (0, 0, 0)).is_transposed

    def is_unstacked_by(self, method: str, key: str) -> bool:
        """Whether transformers, given that `quant_method`, wants this stack split by expert."""
        quantizers: Any = importlib.import_module(internals.QUANTIZERS)
        kind = type(self.model.get_submodule(module_of(key))).__name__
        patch = quantizers.MODULES_TO_PATCH_FOR_QUANTIZATION.get(kind)
        return patch is not None and method in patch["quantization_methods"]

    def published(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors as its checkpoints have them, which other readers expect."""
        model = copy.copy(self.model)
        if not internals.has_weight_conversions(model):
            # transformers would drop the prefixes of a model's parts too, which vLLM needs.
            steps = [
                each
                for each in self._mapping.get_model_conversion_mapping(model, add_legacy=False)
                if type(each).__name__ != "PrefixChange" or getattr(each, "scope_prefix", None)
            ]
            internals.set_weight_conversions(model, steps)
        return self._loading.revert_weight_conversion(model, tensors)  # type: ignore[no-any-return]

    def to_write(self, keys: list[str]) -> dict[str, list[Found]]:
        """For each key, the published names. None may lead to a key that is part of a tensor."""
        outlines = {key: torch.empty(self.state[key].shape, device="meta") for key in keys}
        found: dict[str, list[Found]] = {key: [] for key in keys}
        for name, outline in self.published(outlines).items():
            place = self.locate(name, outline.shape)
            found.get(place.key, []).append(Found(name, place))
        return found
