"""The two formats that Octavo writes: their tensors' names, and their `quantization_config`."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from octavo._checkpoint.errors import CheckpointError
from octavo._checkpoint.schemes import Kind
from octavo._checkpoint.stored import input_scale_names, scale_names
from octavo._convert import classes, stacks
from octavo._granularity import Granularity
from octavo._weight import BLOCK, FrozenWeight

#: With the granularity of weights that aren't FP8 yet.
FORMATS: dict[str, Granularity] = {"compressed-tensors": "row", "fp8": BLOCK}

_FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
_WEIGHTS: dict[Granularity, dict[str, Any]] = {
    "tensor": {"strategy": "tensor"},
    "row": {"strategy": "channel"},
    BLOCK: {"strategy": "block", "block_structure": list(BLOCK)},
}

_CONV1D = "only octavo.load reads the result, since transformers and vLLM have no FP8 Conv1D"
_WHOLE_STACKS = (
    "this model's checkpoints hold experts in whole stacks, whose scales transformers drops when "
    "it dequantizes, so that it computes wrong numbers; read the result with octavo.load, or "
    "leave the experts out of FP8"
)
_SHORT_BLOCKS = (
    "some widths aren't multiples of 128, and where transformers dequantizes 'fp8', as on a CPU, "
    "it then fails or computes wrong numbers; read the result with octavo.load, or scale by rows "
    "in 'compressed-tensors'"
)
_BOUND = "the format has no bound on inputs, so that is not kept"


def _module_of(name: str) -> str:
    return name.rpartition(".")[0]


def _has_unequal_blocks(codes: Tensor) -> bool:
    axes = zip(codes.shape[-2:], BLOCK, strict=True)
    return any(length > block and length % block for length, block in axes)


def _group(granularity: Granularity, is_static: bool, targets: list[str]) -> dict[str, Any]:
    inputs: dict[str, Any] = {"strategy": "tensor" if is_static else "token"}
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

    def __init__(self, model: torch.nn.Module, format: str) -> None:
        self._model, self._format = model, format
        self._kinds: dict[Kind, dict[str, None]] = defaultdict(dict)
        self._plain: dict[str, None] = {}
        #: What the user has to know about the result, each once.
        self.caveats: dict[str, None] = {}

    def check(self, key: str, weight: FrozenWeight) -> None:
        granularity = weight.granularity
        if weight.amax_limit is not None:
            self.caveats[_BOUND] = None
        if self._format == "fp8" and (granularity != BLOCK or weight.input_scale is not None):
            held = (
                "has a static input scale"
                if granularity == BLOCK
                else f"is scaled by {granularity!r}"
            )
            raise CheckpointError(
                f"{key} {held}, but the format 'fp8' holds blocks of {BLOCK} with dynamic inputs, "
                "and no weight is quantized twice; use 'compressed-tensors'"
            )

    def encode(self, name: str, key: str, weight: FrozenWeight, turned: bool) -> dict[str, Tensor]:
        """A matrix is stored as [outputs, inputs]. A whole stack is the other way if `turned`."""
        codes, scale, granularity, parts, _, static = weight
        self.check(key, weight)
        if granularity == BLOCK and parts > 1 and not weight.has_scales_for(1):
            raise CheckpointError(
                f"{key} has blocks that start anew at row {codes.shape[1] // parts}, but this "
                "model's checkpoints hold it in one piece; quantize it by 'row'"
            )
        if not scale.isfinite().all():
            raise CheckpointError(f"{key} has a NaN or an infinity, which no reader would take")
        module = self._model.get_submodule(_module_of(key))
        if classes.plain_base(module) not in (None, torch.nn.Linear):
            self.caveats[_CONV1D] = None
        if self._format == "fp8" and _has_unequal_blocks(codes):
            self.caveats[_SHORT_BLOCKS] = None
        if codes.dim() == 3:
            self.caveats[_WHOLE_STACKS] = None
            if turned:
                codes, scale = codes.mT, scale.mT
        kind = Kind(granularity, static is not None)
        self._kinds[kind] |= dict.fromkeys(map(_module_of, (key, name)))
        tensors = {name: codes, scale_names(name)[self._format == "fp8"]: torch.atleast_1d(scale)}
        if static is not None:
            tensors[input_scale_names(name)[0]] = torch.atleast_1d(static)
        return tensors

    def note_plain(self, name: str, key: str, tensor: Tensor) -> None:
        """A router is a linear layer to vLLM, whatever it is here."""
        try:
            module = self._model.get_submodule(_module_of(key))
        except AttributeError:
            module = None
        if (
            tensor.dim() == 2
            and name.endswith(".weight")
            and not isinstance(module, torch.nn.Embedding)
        ):
            self._plain |= dict.fromkeys(map(_module_of, (key, name)))

    def _ignored(self, quantized: set[str]) -> list[str]:
        layers = [
            name
            for name, module in self._model.named_modules(remove_duplicate=False)
            if isinstance(module, torch.nn.Linear) or stacks.is_stack(module)
        ]
        return sorted({*self._plain, *layers} - quantized)

    def settings(self) -> dict[str, Any]:
        quantized = {name for names in self._kinds.values() for name in names}
        if not quantized:
            raise CheckpointError("the model has no layer to quantize; `octavo advise` says why")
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
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": list(BLOCK),
                "modules_to_not_convert": exact,
            }
        groups = [
            _group(*kind, list(names) if len(self._kinds) > 1 else ["Linear"])
            for kind, names in self._kinds.items()
        ]
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": ignored,
            "kv_cache_scheme": None,
        }
