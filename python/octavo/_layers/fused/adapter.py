"""A LoRA adapter that a fused block runs beside a weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo import _core
from octavo._layers.weight import Weight


class Adapted(NamedTuple):
    """A weight whose layer's output gains scale * dropout(x) @ first.T @ second.T."""

    weight: Weight
    first: Tensor
    """[rank, in_features]. Both factors have any float dtype, and multiply in 16 bits."""
    second: Tensor
    """[out_features, rank]."""
    scale: float
    dropout: float = 0.0
    seed: Tensor | None = None
    """From `draw_seed`, if there is dropout. Each pass computes the mask from it."""

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    @property
    def requires_grad(self) -> bool:
        return any(isinstance(each, Tensor) and each.requires_grad for each in self[:3])


def can_fuse_adapter(in_features: int) -> bool:
    return in_features % _core.FUSED_WIDTH_MULTIPLE == 0


def draw_seed(device: torch.device) -> Tensor:
    """From PyTorch's generator, so that checkpointing and CUDA graphs treat it as any dropout."""
    return torch.randint(torch.iinfo(torch.int32).max, (1,), dtype=torch.int32, device=device)


class Adapters(NamedTuple):
    """Those of a block's layers, as its inputs hold them. A layer without one has None."""

    firsts: tuple[Any, ...]
    seconds: tuple[Any, ...]
    seeds: tuple[Any, ...]
    options: tuple[float, ...]
    """Each layer's scale and dropout in turn. Empty if no layer has an adapter."""

    def ranks(self) -> tuple[int, ...]:
        return tuple([0 if a is None else a.shape[0] for a in self.firsts]) if self.options else ()

    def for_core(self, layer: int, gradients: "Adapters | None" = None) -> tuple[Any, ...]:
        """What ends a layer's tuple: nothing, or its adapter."""
        if self.firsts[layer] is None:
            return ()
        tensors = self.firsts[layer], self.seconds[layer], self.seeds[layer]
        wanted = (gradients.firsts[layer], gradients.seconds[layer]) if gradients else (None, None)
        return ((*tensors, *self.options[2 * layer : 2 * layer + 2], *wanted),)


def separate(weights: Sequence[Any], count: int) -> tuple[Sequence[Any], Adapters]:
    """The bare weights, and the adapters of a block with room for `count` layers."""
    for weight in weights:
        if type(weight) is Adapted:
            break
    else:
        nothing = (None,) * count
        return weights, Adapters(nothing, nothing, nothing, ())
    padded = [*weights, *[None] * (count - len(weights))]
    rows = [
        each if type(each) is Adapted else (each, None, None, 0.0, 0.0, None) for each in padded
    ]
    bare, firsts, seconds, scales, dropouts, seeds = zip(*rows, strict=True)
    options = tuple([float(each) for pair in zip(scales, dropouts, strict=True) for each in pair])
    return bare[: len(weights)], Adapters(firsts, seconds, seeds, options)
