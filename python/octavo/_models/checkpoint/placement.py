"""Says which stored tensors make each of a model's, and ties the others as transformers does."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from octavo._models import transformers_internals as internals
from octavo._models.checkpoint.errors import CheckpointError, first_sentence
from octavo._models.checkpoint.names import Found, Names, Place
from octavo._models.checkpoint.shards import Shards

# Scales for a cache of keys and values, which Octavo leaves in the model's dtype, and leftovers.
_NEEDLESS = (
    *(r"\.(q|k|v|kv|prob|output)_scale$", r"\.input_scale_ub$"),
    *(r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$"),
)


def matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def experts_in_order(shards: Shards, pieces: list[Found], experts: int, parts: int) -> list[Found]:
    """Each expert's parts, expert by expert."""
    by_place = {(found.place.expert, found.place.part): found for found in pieces}
    wanted = [(expert, part) for expert in range(experts) for part in range(parts)]
    lacking = [expert for expert, part in wanted if (expert, part) not in by_place]
    if lacking or len(pieces) != len(wanted):
        name, place = pieces[0]
        raise shards.fault(
            name,
            f"is one of {len(pieces)} matrices for {place.key}, which takes {len(wanted)}"
            + (f"; expert {lacking[0]} lacks one" if lacking else ""),
        )
    return [by_place[each] for each in wanted]


class Placement:
    """A key names a tensor in the model's `state_dict`, and its outline is its meta tensor.

    Making one reads no values, and raises if the model needs a tensor that no file has.
    """

    def __init__(self, names: Names, shards: Shards, places: Mapping[str, Place]) -> None:
        self._model, self._names, self._shards = names.model, names, shards
        self._outlines = names.state
        #: The stored tensors that are read together, by the first key that they make.
        self.groups: dict[str, list[Found]] = {}
        self.unused: list[str] = []
        for name, place in places.items():
            self._add(name, place)
        #: For each key that is stored or tied to one that is, the stored key.
        self.sources: dict[str, str] = {}
        #: For each stored key, the tensors that make it.
        self.pieces: dict[str, list[Found]] = {}
        for first, pieces in self.groups.items():
            for key in [first] if pieces[0].place.is_plain else self.outlined(pieces):
                self.sources[key], self.pieces[key] = key, pieces
        self._tie()
        #: Constants that the model computes if no file has them.
        self.computed = [key for key in self._outlines if key not in self.sources]
        self._check_complete()

    def _add(self, name: str, place: Place) -> None:
        if place.key not in self._outlines:
            ignored = internals.ignored_if_unexpected(self._model)
            if not matches((*_NEEDLESS, *ignored), name):
                self.unused.append(name)
            return
        pieces = self.groups.setdefault(place.key, [])
        if pieces and None in (place.pattern, pieces[0].place.pattern):
            raise self._shards.fault(name, f"has the same place in the model as {pieces[0].name}")
        pieces.append(Found(name, place))

    def _tie(self) -> None:
        """A key that is stored keeps its own values, whatever the config ties it to."""
        for target, source in self._model.all_tied_weights_keys.items():
            for absent, present in ((target, source), (source, target)):
                if absent in self._outlines and present in self.sources:
                    self.sources.setdefault(absent, self.sources[present])
        # A model may also hold one module under several names.
        aliases = defaultdict(list)
        for key, outline in self._outlines.items():
            aliases[id(outline)].append(key)
        for keys in aliases.values():
            known = [self.sources[key] for key in keys if key in self.sources]
            for key in keys if known else ():
                self.sources.setdefault(key, known[0])

    def _check_complete(self) -> None:
        optional = internals.ignored_if_missing(self._model)
        missing = [
            key
            for key in self.computed
            if self._outlines[key].requires_grad or not matches(optional, key)
        ]
        if missing:
            more = f" (nor {len(missing) - 1} more)" if len(missing) > 1 else ""
            raise CheckpointError(
                f"{self._shards.listing} has no {missing[0]}{more}, which the config's "
                f'{type(self._model).__name__} needs; correct the config\'s "architectures", or '
                "save the whole model again"
            )

    def _stacked(self, pieces: list[Found], read: Callable[[Found], Tensor]) -> Tensor:
        place = pieces[0].place
        experts, parts = len(self._outlines[place.key]), 1 + max(each.place.part for each in pieces)
        matrices = [read(each) for each in experts_in_order(self._shards, pieces, experts, parts)]
        stack: Tensor = torch.stack(matrices).unflatten(0, (experts, parts)).flatten(1, 2)
        return stack.mT if place.is_transposed else stack

    def arranged(self, pieces: list[Found], read: Callable[[Found], Tensor]) -> dict[str, Tensor]:
        """The model's tensors that one group makes, by their keys."""
        first, place = pieces[0]
        try:
            if place.expert is None:
                results = self._names.rearranged({found: read(found) for found in pieces})
            else:
                results = {place.key: self._stacked(pieces, read)}
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._shards.fault(
                first, f"and its like don't fit together ({first_sentence(error)})"
            ) from error
        results = {key: values for key, values in results.items() if key in self._outlines}
        for key, values in results.items():
            self._shards.check_shape(first, self._outlines[key].shape, values.shape)
        return results

    def outlined(self, pieces: list[Found]) -> dict[str, Tensor]:
        """`arranged`, with its checks, on meta tensors of the stored shapes."""
        entries = self._shards.entries
        return self.arranged(
            pieces, lambda found: torch.empty(entries[found.name].shape, device="meta")
        )
