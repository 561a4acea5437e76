"""Moves a checkpoint's tensors into a model that was built on the meta device."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from octavo._checkpoint.assembly import assemble
from octavo._checkpoint.errors import CheckpointError, first_sentence
from octavo._checkpoint.names import Found, Names
from octavo._checkpoint.stored import StoredWeights
from octavo._convert import freezing

# Scales for a cache of keys and values, which Octavo leaves in the model's dtype, and leftovers.
_NEEDLESS = (r"\.(q|k|v|kv|prob|output)_scale$", r"\.input_scale_ub$", r"rotary_emb\.inv_freq$")


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _dtype_of(model: Any, key: str, dtype: torch.dtype) -> torch.dtype:
    """transformers keeps some tensors in float32, whatever `dtype` the model gives them."""
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    is_kept = _matches((each.replace("*", ".*") for each in patterns), key)
    return torch.float32 if is_kept and dtype.is_floating_point else dtype


class Filling:
    """A key names a tensor in the model's `state_dict`, and its outline is its meta tensor."""

    def __init__(self, model: Any, stored: StoredWeights, device: torch.device) -> None:
        self._model, self._stored, self._shards, self._device = model, stored, stored.shards, device
        self._names = Names(model)
        self._outlines = self._names.state
        self._missing = dict.fromkeys(self._outlines)
        self._found: dict[str, list[Found]] = {}
        #: Both by the id of an outline, which tied keys share.
        self._tied_keys: dict[int, list[str]] = defaultdict(list)
        self._filled: dict[int, Tensor] = {}
        for key, outline in self._outlines.items():
            self._tied_keys[id(outline)].append(key)
        self.unused: list[str] = []
        self.dequantized: list[str] = []

    def run(self) -> None:
        self._find_places()
        self._compute_constants()
        self._freeze_layers()
        for key, pieces in self._found.items():
            if key in self._missing:
                self._fill(pieces)
        self._tie_the_rest()

    def _find_places(self) -> None:
        ignored = (*_NEEDLESS, *(self._model._keys_to_ignore_on_load_unexpected or ()))
        for name, entry in self._shards.entries.items():
            if name in self._stored.scale_tensors:
                continue
            place = self._names.locate(name, entry.shape)
            if place.key not in self._outlines:
                if not _matches(ignored, name):
                    self.unused.append(name)
                continue
            pieces = self._found.setdefault(place.key, [])
            if pieces and None in (place.pattern, pieces[0].place.pattern):
                raise self._shards.fault(
                    name, f"has the same place in the model as {pieces[0].name}"
                )
            pieces.append(Found(name, place))

    def _compute_constants(self) -> None:
        """Such as rotary frequencies, which no file has. Weights are still without memory."""
        optional = self._model._keys_to_ignore_on_load_missing
        constants = [key for key, _ in self._model.named_buffers(remove_duplicate=False)]
        for key in constants:
            self._set(key, torch.zeros_like(self._model.get_buffer(key), device="cpu"))
        for key, outline in self._outlines.items():
            if not outline.requires_grad and _matches(optional, key) and key not in self._found:
                del self._missing[key]
                if isinstance(outline, torch.nn.Parameter):
                    zeros = torch.zeros_like(outline, device="cpu")
                    self._set(key, torch.nn.Parameter(zeros, requires_grad=False))
                    constants.append(key)
        with torch.random.fork_rng(devices=[]):
            self._model.initialize_weights()
        for key in constants:
            module, name = self._owner(key)
            values = getattr(module, name)
            moved = values.to(self._device)
            is_parameter = isinstance(values, torch.nn.Parameter)
            self._set(key, torch.nn.Parameter(moved, False) if is_parameter else moved)

    def _fp8_source(self, key: str) -> str | None:
        """`key` itself or one that is tied to it, if the checkpoint has that in FP8."""
        choices = (key, *self._tied_keys[id(self._outlines[key])])
        source = next((each for each in choices if each in self._found), None)
        is_fp8 = source is not None and all(
            name in self._stored and place.is_plain for name, place in self._found[source]
        )
        return source if is_fp8 else None

    def _freeze_layers(self) -> None:
        holders: dict[str | None, torch.nn.Module] = {}
        for layer, prefixes in freezing.freezable(self._model).items():
            layouts = freezing.layouts_of(layer)
            sources = {name: self._fp8_source(f"{prefixes[0]}.{name}") for name in layouts}
            keys = {name: key for name, key in sources.items() if key is not None}
            if len(keys) < len(layouts):
                continue
            holder = holders.setdefault(sources[next(iter(layouts))], layer)
            if holder is layer:
                weights = {
                    name: assemble(
                        self._stored,
                        self._found[key],
                        self._outlines[key].shape,
                        layouts[name],
                        self._device,
                    )
                    for name, key in keys.items()
                }
                freezing.install(layer, weights)
            else:
                freezing.share(layer, holder)
            for prefix in prefixes:
                for name in layouts:
                    del self._missing[f"{prefix}.{name}"]

    def _values(self, found: Found) -> Tensor:
        name, place = found
        if name not in self._stored:
            return self._shards.read(name)
        self.dequantized.append(name)
        dtype = _dtype_of(self._model, place.key, self._outlines[place.key].dtype)
        return self._stored.dequantized(name, dtype, place.is_turned)

    def _fill(self, pieces: list[Found]) -> None:
        first = pieces[0].name
        tensors = {found: self._values(found) for found in pieces}
        try:
            results = self._names.rearranged(tensors)
        except (RuntimeError, ValueError, IndexError) as error:
            raise self._shards.fault(
                first, f"and its like don't fit together ({first_sentence(error)})"
            ) from error
        for key, values in results.items():
            outline = self._outlines[key]
            self._shards.check_shape(first, outline.shape, values.shape)
            if values.is_floating_point() != outline.is_floating_point():
                raise self._shards.fault(
                    first, f"is {values.dtype}, but the model has {outline.dtype}"
                )
            self._copy_in(key, values)

    def _copy_in(self, key: str, values: Tensor) -> None:
        """A copy, so that the model doesn't depend on the file. Tied keys share equal values."""
        outline = self._outlines[key]
        dtype = _dtype_of(self._model, key, outline.dtype)
        tensor = torch.empty(values.shape, dtype=dtype, device=self._device).copy_(values)
        twin = self._filled.get(id(outline))
        if twin is not None and (tensor.is_meta or torch.equal(twin, tensor)):
            tensor = twin
        elif isinstance(outline, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, outline.requires_grad)
        self._filled.setdefault(id(outline), tensor)
        self._set(key, tensor)
        self._missing.pop(key, None)

    def _tie_the_rest(self) -> None:
        for key in self._missing:
            twin = self._filled.get(id(self._outlines[key]))
            if twin is None:
                raise CheckpointError(
                    f"{self._shards.listing} has no {key}, which the config's model needs"
                )
            self._set(key, twin)

    def _owner(self, key: str) -> tuple[torch.nn.Module, str]:
        path, _, name = key.rpartition(".")
        return self._model.get_submodule(path), name

    def _set(self, key: str, tensor: Tensor) -> None:
        setattr(*self._owner(key), tensor)
