"""The two formats that Octavo writes: their tensors' names, and their `quantization_config`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from octavo._layers.weight import BLOCK, FrozenWeight
from octavo._models.checkpoint import vllm_names
from octavo._models.checkpoint.errors import CheckpointError
from octavo._models.checkpoint.names import Found, Names, module_of
from octavo._models.checkpoint.policy import Policy, Stored, notes_on
from octavo._models.checkpoint.schemes import Kind
from octavo._models.checkpoint.stored import input_scale_names, scale_names
from octavo._models.convert import stacks
from octavo._ops.granularities import Granularity

#: With the granularity of weights that aren't FP8 yet.
FORMATS: dict[str, Granularity] = {"compressed-tensors": "row", "fp8": BLOCK}

_WAY_OUT = "keep a float checkpoint, and call octavo.freeze after loading it"
_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_WEIGHTS: dict[Granularity, dict[str, Any]] = {
    "tensor": {"strategy": "tensor"},
    "row": {"strategy": "channel"},
    BLOCK: {"strategy": "block", "block_structure": list(BLOCK)},
}


def _unstacked(name: str, stack: Tensor) -> dict[str, Tensor]:
    """A linear layer's weight for each expert and part of a stack of [inputs, outputs]."""
    parts = name.rpartition(".")[2].removesuffix("_proj").split("_")
    return {
        f"{module_of(name)}.{expert}.{part}_proj.weight": weight
        for expert, matrix in enumerate(stack)
        for part, weight in zip(parts, matrix.mT.chunk(len(parts)), strict=True)
    }


def _group(kind: Kind, targets: list[str]) -> dict[str, Any]:
    granularity, is_static = kind.granularity, kind.is_static
    inputs: dict[str, Any] = {"strategy": "tensor" if is_static or kind.is_tensorwise else "token"}
    if granularity == BLOCK and not is_static:
        inputs = {"strategy": "group", "group_size": BLOCK[1]}
    return {
        "targets": targets,
        "weights": {**_FP8, **_WEIGHTS[granularity], "dynamic": False},
        "input_activations": {**_FP8, **inputs, "dynamic": not is_static},
        "output_activations": None,
        "format": "float-quantized",
    }


class Encoder:
    """Names each weight's tensors, and remembers what the config has to say of them.

    transformers matches its lists against the model's names, and vLLM against the checkpoint's, so
    a module stands in them under both.
    """

    def __init__(
        self, names: Names, stored: Stored, format: str, candidates: Mapping[str, Kind]
    ) -> None:
        """`candidates` are the keys that could be FP8."""
        self._model, self._names, self._format = names.model, names, format
        self._kinds: dict[Kind, dict[str, None]] = defaultdict(dict)
        self._plain: set[str] = set()
        self._plain_stacks: set[str] = set()
        reasons = Policy(names, stored, format).float_weights(candidates)
        #: The keys to write in FP8.
        self.chosen = {key: kind for key, kind in candidates.items() if key not in reasons}
        #: Which of the candidates stay in float, and why.
        self.notes = notes_on(reasons)
        # vLLM takes experts with one scale each only beside static input scales.
        self._repeats_scales = any(
            kind == Kind("tensor", False) and names.state[key].dim() == 3
            for key, kind in self.chosen.items()
        )
        self._check(candidates, (each for pieces in stored.values() for each in pieces))

    def _check(self, candidates: Mapping[str, Kind], stored: Iterable[Found]) -> None:
        """Before anything is written, which takes minutes."""
        for key, (granularity, is_static, _) in candidates.items():
            if self._format == "fp8" and (granularity != BLOCK or is_static):
                held = "has a static input scale" if is_static else f"is scaled by {granularity!r}"
                raise CheckpointError(
                    f"{key} {held}, but the format 'fp8' holds blocks of {BLOCK} with dynamic "
                    "inputs, and no weight is quantized twice; use 'compressed-tensors'"
                )
        for found in stored:
            if self._format == "fp8" and self._names.is_taken_for_scale(found):
                raise CheckpointError(
                    f"in the format 'fp8', transformers takes {found.name} for a weight's scale, "
                    "and computes wrong numbers; use 'compressed-tensors'"
                )
        for pattern in self._names.split_weights():
            # Only a layer of that name with a scale of its own gets transformers past this.
            if self._format == "fp8" or not any(re.search(pattern, key) for key in self.chosen):
                raise CheckpointError(
                    f"transformers splits this model's weights as it loads them ({pattern}), and "
                    f"so fails on any checkpoint of it in the format '{self._format}'; {_WAY_OUT}"
                )
        for key, tensor in self._names.state.items():
            is_square = tensor.dim() == 3 and tensor.shape[1] == tensor.shape[2]
            if is_square and self._names.is_published_transposed(key):
                raise CheckpointError(
                    f"{key} is {list(tensor.shape)}, and transformers and vLLM read this model's "
                    "square experts opposite ways round, so one would compute wrong numbers; "
                    f"{_WAY_OUT}"
                )

    def encode(self, name: str, key: str, weight: FrozenWeight) -> dict[str, Tensor]:
        """One matrix of [outputs, inputs], with its scales."""
        codes, scale, static = weight.codes, weight.scale, weight.input_scale
        if not scale.isfinite().all():
            raise CheckpointError(f"{key} has a NaN or an infinity, which no reader would take")
        kind = self.chosen[key]
        if self._repeats_scales and kind == Kind("tensor", False):
            kind, scale = Kind("row", False), scale.expand(len(codes), 1)
        self._kinds[kind] |= dict.fromkeys(map(module_of, (key, name)))
        tensors = {name: codes, scale_names(name)[self._format == "fp8"]: torch.atleast_1d(scale)}
        if static is not None:
            tensors[input_scale_names(name)[0]] = torch.atleast_1d(static)
        return tensors

    def encode_plain(self, found: Found, tensor: Tensor) -> dict[str, Tensor]:
        """A tensor that is not FP8, in the layout that readers expect."""
        name, (key, *_) = found
        module, modules = self._names.modules.get(module_of(key)), {module_of(key), module_of(name)}
        is_stack = module is not None and stacks.is_stack(module)
        # A router is a linear layer to vLLM, whatever it is here.
        if tensor.dim() == 2 and name.endswith(".weight"):
            self._plain |= set() if isinstance(module, torch.nn.Embedding) else modules
        if is_stack:
            whole = module_of(name) if found.place.expert is None else name.rsplit(".", 3)[0]
            self._plain_stacks |= {module_of(key), whole}
        if is_stack and tensor.dim() == 3:
            if self._names.is_unstacked_by(self._format, key):
                return _unstacked(name, tensor)
            if self._names.is_published_transposed(key) and not found.place.is_transposed:
                return {name: tensor.mT}
        return {name: tensor}

    def _ignored(self, quantized: set[str]) -> list[str]:
        layers = [
            name
            for name, module in self._names.modules.items()
            if isinstance(module, torch.nn.Linear) or name.endswith(".experts")
        ]
        names = {*self._plain, *self._plain_stacks, *layers} - quantized
        return sorted(self._spelled(names) - quantized)

    def _spelled(self, names: Iterable[str]) -> set[str]:
        return {each for name in names for each in vllm_names.spellings(name, self._model.config)}

    def settings(self) -> dict[str, Any]:
        quantized = {name for names in self._kinds.values() for name in names}
        ignored = self._ignored(quantized)
        if self._format == "fp8":
            # To transformers an entry is a pattern for a name's start, or a name's end.
            everything = "\n".join(["", *quantized, ""])
            exact = [
                f"{re.escape(name)}$"
                if f"\n{name}" in everything or f"{name}\n" in everything
                else name
                for name in ignored
            ]
            # transformers renames the entries, also those that are the model's own names already.
            # Brackets hide their words from it, and the empty alternative takes any prefix.
            exact += [
                "$|" + re.sub(r"(?<![^.])\w", r"[\g<0>]", re.escape(name)) + "$"
                for name in ignored
                if name in self._names.modules and self._names.is_renamed(name)
            ]
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": list(BLOCK),
                "modules_to_not_convert": exact,
                # vLLM takes no patterns, and prefers this key.
                "ignored_layers": ignored,
            }
        kinds = self._kinds or {Kind("row", False): {}}
        groups = [
            _group(kind, sorted(self._spelled(names)) if len(kinds) > 1 else ["Linear"])
            for kind, names in kinds.items()
        ]
        # Readers look a stack up by the names of its experts, whatever the files call them.
        ignored += [rf"re:{re.escape(name)}\." for name in sorted(self._plain_stacks)]
        # transformers dequantizes at the first call of the whole model, but `generate` starts with
        # the encoder. At loading, transformers would take the first group's scheme for all.
        has_encoder = getattr(self._model.config, "is_encoder_decoder", False)
        starts_with_encoder = self._model.can_generate() and has_encoder
        at_loading = {"run_compressed": False} if starts_with_encoder and len(groups) == 1 else {}
        return at_loading | {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": ignored,
            "kv_cache_scheme": None,
        }
