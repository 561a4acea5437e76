"""Decides which weights stay in float, because transformers or vLLM would misread them in FP8."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from octavo._layers.weight import BLOCK
from octavo._models.checkpoint import vllm_names
from octavo._models.checkpoint.names import Found, Names, module_of
from octavo._models.checkpoint.schemes import Kind
from octavo._models.convert import classes
from octavo._models.convert.pretrained import is_pretrained

#: The tensors of the checkpoint for each key of the model's `state_dict`.
Stored = Mapping[str, Sequence[Found]]
_FIELDS_OF_EXPERTS = (
    ("num_local_experts", "num_experts"),
    ("hidden_size",),
    ("moe_intermediate_size", "intermediate_size"),
    ("hidden_activation", "hidden_act"),
)
_CONTAINERS = torch.nn.ModuleList | torch.nn.ModuleDict | torch.nn.Sequential


class Policy:
    def __init__(self, names: Names, stored: Stored, format: str) -> None:
        self._names, self._stored, self._format = names, stored, format
        self._model, self._modules = names.model, names.modules
        self._text_config = self._model.config.get_text_config(decoder=True)
        self._has_language_model = self._model.can_generate() or any(
            name.endswith("language_model") for name in self._modules
        )
        tied = names.tied_keys()
        self._tied = {*tied, *tied.values()}

    def _about_place(self, name: str) -> str | None:
        steps = name.split(".")
        above = [self._modules[".".join(steps[:end])] for end in range(len(steps))]
        owner = next(filter(is_pretrained, reversed(above)))
        if self._has_language_model and type(owner.config) is not type(self._text_config):
            return "vLLM takes FP8 only in the language model"
        if not any(isinstance(module, _CONTAINERS) for module in above):
            return "vLLM takes FP8 only in a model's repeated blocks"
        if self._names.stays_in_float32(name):
            return "transformers keeps them out of FP8"
        if self._format == "fp8" and "experts" in steps[:-1]:
            return "in the format 'fp8', transformers takes only experts that it stacks"
        if self._format == "fp8" and self._model.config.model_type in vllm_names.WITHOUT_FP8_FORMAT:
            return "vLLM takes this model's scales only in the format 'compressed-tensors'"
        return None

    def _key_rows(self, key: str, rows: int) -> int:
        """Those of k, if the weight holds q, k and v. vLLM cuts the scales there."""
        config = self._text_config
        if not re.search(vllm_names.HOLDS_QKV, key) or not hasattr(config, "num_key_value_heads"):
            return rows
        heads, k_heads = config.num_attention_heads, config.num_key_value_heads
        return rows * k_heads // (heads + 2 * k_heads) if k_heads else rows

    def _follows_config(self, experts: Any) -> bool:
        """On a GPU, transformers replaces experts by FP8 ones that it builds from these fields."""
        config = getattr(experts, "config", self._text_config)
        *sizes, activation = (
            next((getattr(config, name) for name in names if hasattr(config, name)), None)
            for names in _FIELDS_OF_EXPERTS
        )
        return activation is not None and sizes == list(experts.down_proj.shape)

    def _about_storage(self, key: str, kind: Kind) -> str | None:
        layer, shape = self._modules[module_of(key)], self._names.state[key].shape
        places = [place for _, place in self._stored.get(key, ())]
        if classes.plain_base(layer) not in (None, torch.nn.Linear):
            return "transformers and vLLM have no FP8 Conv1D"
        is_subclass = any(each.__module__.startswith("transformers.") for each in type(layer).mro())
        if self._format == "fp8" and len(shape) == 2 and is_subclass:
            return "in the format 'fp8', transformers takes no subclass of Linear"
        if key in self._tied:
            return "transformers ties weights, but not their scales"
        if not places or not all(place.is_plain for place in places):
            return "transformers splits or permutes them as it loads, but not their scales"
        is_stack = len(shape) == 3
        if is_stack and places[0].expert is None:
            return "transformers and vLLM drop the scales of experts that are stored in one piece"
        if not all(map(self._names.has_place_for_scale, self._stored[key])):
            return "transformers renames them as it loads, but not their scales"
        rows = shape[-2] // (1 + max(place.part for place in places))
        lengths = rows, self._key_rows(key, rows), shape[-1]
        if kind.granularity == BLOCK and any(n % BLOCK[0] or not n for n in lengths):
            return (
                f"transformers and vLLM need whole blocks of {BLOCK}; 'compressed-tensors' by rows "
                "takes any width"
            )
        if is_stack and kind.granularity == BLOCK and self._format != "fp8":
            return "transformers takes experts by blocks only in the format 'fp8'"
        if is_stack and self._format == "fp8" and not self._follows_config(layer):
            return "in the format 'fp8', transformers can't build these experts from the config"
        if is_stack and kind.is_static and kind.granularity != "tensor":
            return "vLLM takes static input scales only for experts with one scale each"
        return None

    def _groups(self) -> list[set[str]]:
        """The keys that a reader holds in one layer, under the model's names or the stored ones."""
        groups: dict[object, set[str]] = defaultdict(set)
        layers = {module_of(name) for pieces in self._stored.values() for name, _ in pieces}
        layers |= self._modules.keys()
        for key, pieces in self._stored.items():
            axes = self._names.state[key].dim() if key in self._names.state else 0
            if axes == 3:
                groups[module_of(key)].add(key)
            if axes != 2:
                continue
            for name in (key, *(name for name, place in pieces if place.expert is None)):
                parent, _, layer = module_of(name).rpartition(".")
                for number, joined in enumerate(vllm_names.JOINED):
                    if layer in joined and f"{parent}.{joined[0]}" in layers:
                        groups[parent, number].add(key)
        return list(groups.values())

    def float_weights(self, candidates: Mapping[str, Kind]) -> dict[str, str]:
        """Those of the keys that must not be FP8, each with the reason."""
        reasons = {
            key: reason
            for key, kind in candidates.items()
            if (reason := self._about_place(module_of(key)) or self._about_storage(key, kind))
        }
        for group in self._groups():
            if len({None if key in reasons else candidates.get(key) for key in group}) > 1:
                for key in sorted(group & candidates.keys()):
                    reasons.setdefault(
                        key, "vLLM joins them with a weight that is in float or scaled otherwise"
                    )
        return reasons


def notes_on(reasons: Mapping[str, str]) -> list[str]:
    """A sentence for each reason."""
    layers: dict[str, dict[str, None]] = defaultdict(dict)
    for key, reason in reasons.items():
        layers[reason][re.sub(r"\.\d+(?=\.|$)", ".*", module_of(key))] = None
    notes = []
    for reason, names in layers.items():
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        notes.append(f"the weights of {', '.join([*names][:3])}{more} stay in float: {reason}")
    return notes
