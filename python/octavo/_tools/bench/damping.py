"""Scales down some weights of a random model, so that its gradients can be checked.

At full size, random layers amplify any rounding until FP8 leaves no signal, in plain PyTorch too.
Random attention also makes all tokens alike, so that a router sends them to the same few experts.
"""

from collections.abc import Iterable

import torch
from torch.nn import Module

from octavo._models.convert import anatomy
from octavo._models.convert.frozen import scale_name

# Powers of two, so that damping can be undone exactly.
_ATTENTION_GAIN = 1 / 32
_LATER_LAYERS_GAIN = 1 / 2


class Damping:
    """It goes by the plain model's names, and so serves each contender's model."""

    def __init__(self, plain: Module, decoder_layers: Iterable[Module]) -> None:
        later = list(decoder_layers)[1:]
        gains: dict[torch.Tensor, float] = {
            each: _LATER_LAYERS_GAIN for layer in later for each in layer.parameters()
        }
        for attention in anatomy.attentions(list(plain.modules())):
            weight = anatomy.output_projection(attention).get_parameter("weight")
            gains[weight] = gains.get(weight, 1) * _ATTENTION_GAIN
        self._gains = {
            name: gains[each]
            for name, each in plain.named_parameters()
            if each in gains and each.ndim > 1 and "lora_" not in name
        }

    def apply(self, model: Module) -> None:
        self._scale(model, power=1)

    def undo(self, model: Module) -> None:
        self._scale(model, power=-1)

    @torch.no_grad()
    def _scale(self, model: Module, power: int) -> None:
        buffers = dict(model.named_buffers())
        for name, gain in self._gains.items():
            # A frozen weight's size is in its scale.
            buffers.get(scale_name(name), model.get_parameter(name)).mul_(gain**power)
