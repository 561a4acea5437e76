"""Takes the factors of peft's LoRA to FP8 experts, past the parametrization that would merge them.

peft adds an update to its stack at each call. Rounded to FP8 with the weight, a small update would
be mostly noise, and frozen codes can't be added to at all.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from octavo._layers import moe
from octavo._models import transformers_internals as internals
from octavo.nn._fusion import lora


class Adapter(NamedTuple):
    """Each expert's weight gains `second @ first`."""

    stack: str
    first: Tensor
    """[experts, rank, in_features]."""
    second: Tensor
    """[experts, out_features, rank]."""

    def __call__(self, rows: Tensor, offsets: Tensor) -> Tensor:
        inner = moe.grouped_linear(rows, self.first, offsets, recipe="backward")
        return moe.grouped_linear(inner, self.second, offsets, recipe="backward")


def _adapter(wrapper: Any, name: str, is_transposed: bool) -> Adapter:
    first = wrapper.lora_A[name].weight.unflatten(0, (wrapper.num_experts, -1))
    second = wrapper.lora_B[name].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if internals.updates_rows_by_b(wrapper) == is_transposed:
        first, second = second.mT, first.mT
    scaled = second * wrapper.scaling[name]
    return Adapter(wrapper.parameter_name, first.contiguous(), scaled.contiguous())


@functools.cache
def pass_adapters(fp8_stacks: Callable[[Any], tuple[str, ...]]) -> None:
    """From now on, a module gets the adapters of its `fp8_stacks` as the option `adapters`."""
    if (kind := internals.parameter_wrapper()) is None:
        return
    merging_forward = kind.forward

    @functools.wraps(merging_forward)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        experts = self.get_base_layer()
        names = [] if options.get("adapter_names") else lora.active_names(self)
        if not names or self.parameter_name not in fp8_stacks(experts):
            return merging_forward(self, *arguments, **options)
        is_transposed = getattr(experts, "is_transposed", False)
        own = [_adapter(self, name, is_transposed) for name in names]
        options.pop("adapter_names", None)
        # Each stack has a wrapper of its own, and those pass their options inwards.
        options["adapters"] = (*options.get("adapters", ()), *own)
        return self.base_layer(*arguments, **options)

    kind.forward = forward
