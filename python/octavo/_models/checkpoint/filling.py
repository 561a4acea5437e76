"""Moves a checkpoint's tensors into a model that was built on the meta device."""

import inspect
import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from octavo._models import transformers_internals as internals
from octavo._models.checkpoint.assembly import assemble
from octavo._models.checkpoint.isolation import ThreadDefaults
from octavo._models.checkpoint.names import Found, Names, Place
from octavo._models.checkpoint.placement import Placement, matches
from octavo._models.checkpoint.stored import StoredWeights
from octavo._models.convert import dispatched, freezing

_ONE_EXPERT = re.compile(r"(.+)\.(\d{1,9})\.(gate_proj|up_proj|down_proj)\.weight")
_STACK_AND_PART = {
    "gate_proj": ("gate_up_proj", 0),
    "up_proj": ("gate_up_proj", 1),
    "down_proj": ("down_proj", 0),
}


def _dtype_of(model: Any, key: str, dtype: torch.dtype) -> torch.dtype:
    """transformers keeps some tensors in float32, whatever `dtype` the model gives them."""
    patterns = [*internals.kept_in_float32(model, strict=True)]
    if dtype == torch.float16:
        patterns += internals.kept_in_float32(model)
    is_kept = matches((each.replace("*", ".*") for each in patterns), key)
    return torch.float32 if is_kept and dtype.is_floating_point else dtype


class Filling:
    """A key names a tensor in the model's `state_dict`, and its outline is its meta tensor."""

    def __init__(self, model: Any, stored: StoredWeights, device: torch.device) -> None:
        self._model, self._stored, self._shards, self._device = model, stored, stored.shards, device
        self._names = Names(model)
        self._outlines = self._names.state
        weights = (name for name in self._shards.entries if name not in stored.scale_tensors)
        places = {name: self._locate(name) for name in weights}
        self._placement = Placement(self._names, self._shards, places)
        self._unfilled = dict(self._placement.sources)
        #: By the id of an outline, which tied keys share.
        self._filled: dict[int, list[Tensor]] = defaultdict(list)
        self.unused = self._placement.unused
        self.dequantized: list[str] = []

    def run(self) -> None:
        self._check_unused()
        self._compute_constants()
        self._freeze_layers()
        self._fill_the_rest()
        self._record_ties()
        self._names.remember()

    def _locate(self, name: str) -> Place:
        """Quantizers store experts one by one, also where transformers reads only whole stacks."""
        place = self._names.locate(name, self._shards.entries[name].shape)
        if place.key in self._outlines or not (match := _ONE_EXPERT.fullmatch(name)):
            return place
        stack, part = _STACK_AND_PART[match[3]]
        up, down, key = (
            self._names.locate(f"{match[1]}.{each}", ()).key
            for each in ("gate_up_proj", "down_proj", stack)
        )
        if not self._outlines.keys() >= {up, down} or not dispatched.has_halves(self._owner(up)[0]):
            return place
        is_transposed = self._outlines[up].shape[1] == self._outlines[down].shape[2]
        return Place(key, _ONE_EXPERT.pattern, int(match[2]), part, is_transposed)

    def _check_unused(self) -> None:
        """A zero point or a smoothing factor beside FP8 codes changes what they stand for."""
        for name in self.unused:
            layer, _, own_name = name.rpartition(".")
            weight = f"{layer}.weight"
            is_beside_codes = weight in self._stored and weight not in self.unused
            if is_beside_codes and own_name != "bias" and self._shards.read(name).float().any():
                raise self._shards.fault(
                    name, "is part of a quantization that Octavo can't run; quantize the original"
                )

    def _compute_constants(self) -> None:
        """Such as rotary frequencies, which no file has. Weights are still without memory."""
        constants = [key for key, _ in self._model.named_buffers(remove_duplicate=False)]
        for key in constants:
            self._set(key, torch.zeros_like(self._model.get_buffer(key), device="cpu"))
        for key in self._placement.computed:
            if isinstance(self._outlines[key], torch.nn.Parameter):
                zeros = torch.zeros_like(self._outlines[key], device="cpu")
                self._set(key, torch.nn.Parameter(zeros, requires_grad=False))
                constants.append(key)
        # The method's decorators replace the functions of torch.nn.init for every thread.
        with torch.no_grad(), ThreadDefaults(torch.float32):
            inspect.unwrap(type(self._model).initialize_weights)(self._model)
        for key in constants:
            values = getattr(*self._owner(key))
            moved = values.to(self._device)
            is_parameter = isinstance(values, torch.nn.Parameter)
            self._set(key, torch.nn.Parameter(moved, False) if is_parameter else moved)

    def _fp8_source(self, key: str) -> str | None:
        """`key` itself or one that is tied to it, if the checkpoint has that in FP8."""
        source = self._unfilled.get(key)
        is_fp8 = source is not None and all(
            name in self._stored and place.is_plain
            for name, place in self._placement.pieces[source]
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
                        self._placement.pieces[key],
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
                    del self._unfilled[f"{prefix}.{name}"]

    def _values(self, found: Found) -> Tensor:
        name, place = found
        if name not in self._stored:
            return self._shards.read(name)
        self.dequantized.append(name)
        dtype = _dtype_of(self._model, place.key, self._outlines[place.key].dtype)
        return self._stored.dequantized(name, dtype, place.is_transposed and place.expert is None)

    def _fill_the_rest(self) -> None:
        takers: dict[str, list[str]] = defaultdict(list)
        for key, source in self._unfilled.items():
            takers[source].append(key)
        wanted = {self._placement.pieces[source][0].name for source in takers}
        for pieces in self._placement.groups.values():
            if pieces[0].name not in wanted:
                continue
            for source, values in self._placement.arranged(pieces, self._values).items():
                outline = self._outlines[source]
                if values.is_floating_point() != outline.is_floating_point():
                    raise self._shards.fault(
                        pieces[0].name, f"is {values.dtype}, but the model has {outline.dtype}"
                    )
                tensor = self._copied(source, values)
                for key in takers[source]:
                    self._set(key, tensor)

    def _copied(self, key: str, values: Tensor) -> Tensor:
        """So that the model doesn't depend on the file. Tied keys share equal values."""
        outline = self._outlines[key]
        dtype = _dtype_of(self._model, key, outline.dtype)
        tensor = torch.empty(values.shape, dtype=dtype, device=self._device).copy_(values)
        for twin in self._filled[id(outline)]:
            if tensor.is_meta or torch.equal(twin, tensor):
                return twin
        if isinstance(outline, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, outline.requires_grad)
        self._filled[id(outline)].append(tensor)
        return tensor

    def _record_ties(self) -> None:
        """As `from_pretrained` does, so that transformers ties no two different weights later."""
        ties = self._model.all_tied_weights_keys
        for target, source in list(ties.items()):
            if {target, source} <= self._outlines.keys() and (
                getattr(*self._owner(target)) is not getattr(*self._owner(source))
            ):
                del ties[target]

    def _owner(self, key: str) -> tuple[torch.nn.Module, str]:
        path, _, name = key.rpartition(".")
        return self._model.get_submodule(path), name

    def _set(self, key: str, tensor: Tensor) -> None:
        setattr(*self._owner(key), tensor)
