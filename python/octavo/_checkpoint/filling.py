"""Moves a checkpoint's tensors into a model that was built on the meta device."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from octavo._checkpoint.errors import CheckpointError, first_sentence
from octavo._checkpoint.names import Names, Place
from octavo._checkpoint.shards import Shards
from octavo._checkpoint.stored import StoredWeights
from octavo._convert import freezing
from octavo._convert.frozen import Layout
from octavo._layout import empty_codes
from octavo._weight import FrozenWeight

# Scales for a cache of keys and values, which Octavo leaves in the model's dtype, and leftovers.
_NEEDLESS = (r"\.(q|k|v|kv|prob|output)_scale$", r"\.input_scale_ub$", r"rotary_emb\.inv_freq$")

Sources = list[tuple[str, Place]]


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


class Filling:
    def __init__(
        self, model: Any, shards: Shards, stored: StoredWeights, device: torch.device
    ) -> None:
        self._model, self._shards, self._stored = model, shards, stored
        self._like = torch.empty(0, device=device)
        self._names = Names(model)
        self._sources: dict[str, Sources] = defaultdict(list)
        #: By the id of the meta tensor that each replaces. Tied keys share that.
        self._filled: dict[int, Tensor] = {}
        self._missing = dict.fromkeys(self._names.state)
        self.unused: list[str] = []
        self.widened: list[str] = []

    def run(self) -> None:
        self._compute_buffers()
        for name in self._shards.entries:
            if name in self._stored.companions:
                continue
            place = self._names.locate(name)
            if place.key in self._names.state:
                self._sources[place.key].append((name, place))
            elif not _matches(
                (*_NEEDLESS, *(self._model._keys_to_ignore_on_load_unexpected or ())), name
            ):
                self.unused.append(name)
        for name, layer, obstacle in list(freezing.candidates(self._model)):
            if obstacle is None:
                self._try_to_freeze(name, layer)
        for sources in self._sources.values():
            self._fill(sources)
        self._tie_the_rest()

    def _compute_buffers(self) -> None:
        """Such as rotary frequencies, which no file has. Parameters are still without memory."""
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        with torch.random.fork_rng(devices=[]):
            self._model.initialize_weights()
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self._like.device))

    def _check_shape(self, name: str, shape: torch.Size, wanted: Iterable[int]) -> None:
        if list(shape) != list(wanted):
            raise self._shards.fault(
                name, f"has the shape {list(shape)}, but the config's model needs {list(wanted)}"
            )

    def _try_to_freeze(self, prefix: str, layer: torch.nn.Module) -> None:
        layouts = freezing.layouts_of(layer, "row")
        keys = {name: f"{prefix}.{name}" for name in layouts}
        each_weight = [self._sources.get(key, []) for key in keys.values()]
        if all(each_weight) and all(
            name in self._stored and place.is_plain for each in each_weight for name, place in each
        ):
            weights = {name: self._frozen(key, layouts[name]) for name, key in keys.items()}
            freezing.install(layer, weights)

    def _frozen(self, key: str, layout: Layout) -> FrozenWeight:
        sources, outline = self._sources.pop(key), self._names.state[key]
        del self._missing[key]
        name, place = sources[0]
        if place.expert is not None:
            return self._stacked(key, sources, layout)
        self._check_single(sources)
        # A matrix is stored as [outputs, inputs], and a whole stack as the model has it.
        is_stack = outline.dim() == 3
        stored_shape = torch.Size(self._shards.entries[name].shape)
        self._check_shape(
            name, stored_shape, (outline if is_stack else layout.turned(outline)).shape
        )
        weight = self._stored.read(name, is_stack and layout.is_transposed, layout.parts)
        codes = empty_codes(self._like, weight.shape, weight.codes.dtype).copy_(weight.codes)
        static = None if weight.input_scale is None else weight.input_scale.to(codes.device)
        return weight._replace(codes=codes, scale=weight.scale.to(codes.device), input_scale=static)

    def _stacked(self, key: str, sources: Sources, layout: Layout) -> FrozenWeight:
        shape = self._names.state[key].shape
        by_place = {(place.expert, place.part): name for name, place in sources}
        wanted = [(expert, part) for expert in range(shape[0]) for part in range(layout.parts)]
        if len(sources) != len(wanted) or by_place.keys() != set(wanted):
            lacking = next(
                (f"; expert {each[0]} lacks one" for each in wanted if each not in by_place), ""
            )
            raise self._shards.fault(
                sources[0][0],
                f"is one of {len(sources)} matrices for {key}, which takes {len(wanted)}{lacking}",
            )
        first = self._stored.read(by_place[0, 0])
        stack = freezing.empty_weight(
            self._like, shape, layout._replace(granularity=first.granularity)
        )
        statics = []
        for place, matrix in zip(wanted, stack.matrices(), strict=True):
            name = by_place[place]
            self._check_shape(name, torch.Size(self._shards.entries[name].shape), matrix.shape)
            weight = self._stored.read(name)
            is_static = weight.input_scale is not None
            if (weight.granularity, is_static) != (
                first.granularity,
                first.input_scale is not None,
            ):
                raise self._shards.fault(
                    name, f"is scaled unlike {by_place[0, 0]}, of the same stack"
                )
            matrix.data.copy_(weight.codes)
            matrix.scale.copy_(weight.scale)
            statics += [] if weight.input_scale is None else [weight.input_scale]
        static = torch.stack(statics).view(shape[0], -1).to(self._like.device) if statics else None
        return stack._replace(amax_limit=first.amax_limit, input_scale=static)

    def _check_single(self, sources: Sources) -> None:
        if len(sources) > 1:
            raise self._shards.fault(
                sources[1][0], f"has the same place in the model as {sources[0][0]}"
            )

    def _values(self, name: str, key: str) -> Tensor:
        if name not in self._stored:
            return self._shards.read(name)
        self.widened.append(name)
        return self._stored.dequantized(name, self._dtype_of(key))

    def _dtype_of(self, key: str) -> torch.dtype:
        dtype, model = self._names.state[key].dtype, self._model
        patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
        if dtype == torch.float16:
            patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
        is_kept = dtype.is_floating_point and _matches(
            (each.replace("*", ".*") for each in patterns), key
        )
        return torch.float32 if is_kept else dtype

    def _fill(self, sources: Sources) -> None:
        first = sources[0][0]
        if any(place.pattern is None for _, place in sources):
            self._check_single(sources)
        tensors = [(name, place, self._values(name, place.key)) for name, place in sources]
        try:
            results = self._names.rearranged(tensors)
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._shards.fault(
                first, f"and its like don't fit together ({first_sentence(error)})"
            ) from error
        for key, values in results.items():
            outline = self._names.state[key]
            self._check_shape(first, values.shape, outline.shape)
            if values.is_floating_point() != outline.is_floating_point():
                raise self._shards.fault(
                    first, f"is {values.dtype}, but the model has {outline.dtype}"
                )
            # A copy, so that the model doesn't depend on the file.
            tensor = self._like.new_empty(values.shape, dtype=self._dtype_of(key)).copy_(values)
            twin = self._filled.get(id(outline))
            if twin is not None and (tensor.is_meta or torch.equal(twin, tensor)):
                tensor = twin
            elif isinstance(outline, torch.nn.Parameter):
                tensor = torch.nn.Parameter(tensor, outline.requires_grad)
            self._filled.setdefault(id(outline), tensor)
            self._set(key, tensor)

    def _set(self, key: str, tensor: Tensor) -> None:
        path, _, name = key.rpartition(".")
        setattr(self._model.get_submodule(path), name, tensor)
        self._missing.pop(key, None)

    def _tie_the_rest(self) -> None:
        for key in list(self._missing):
            outline = self._names.state[key]
            is_optional = not isinstance(outline, torch.nn.Parameter) and _matches(
                self._model._keys_to_ignore_on_load_missing, key
            )
            if id(outline) in self._filled:
                self._set(key, self._filled[id(outline)])
            elif not is_optional:
                raise CheckpointError(
                    f"{self._shards.listing} has no {key}, which the config's model needs"
                )
