"""Checks a contender's first training step against the plain model's, in bf16."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from octavo._tools.bench.reference import check_whole
from octavo._tools.bench.suite import Decibels, WrongResultError
from octavo._tools.bench.timers import Outputs

_CHECKED_WEIGHTS = 8
_SAMPLED_ELEMENTS = 2**20
_LOSS_TOLERANCE = 0.01


def _sample(tensor: Tensor) -> Tensor:
    """Rows from all over a weight, since a copy of each whole one might not fit."""
    rows = tensor.detach().flatten(0, -2)
    return rows[:: math.ceil(rows.numel() / _SAMPLED_ELEMENTS)].to(torch.float32, copy=True)


def _checked_weights(model: Any) -> dict[str, Tensor]:
    """Trained matrices from the first layer to the last, and the head's."""
    ends = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    inner = [pair for pair in trained if pair[1].ndim > 1 and all(pair[1] is not e for e in ends)]
    places = torch.linspace(0, len(inner) - 1, _CHECKED_WEIGHTS).round().int().tolist()
    return dict([*(inner[place] for place in places), *(p for p in trained if p[1] is ends[1])])


class StepCheck:
    """Of the loss, of sampled gradients, and of the direction in which those weights moved."""

    def __init__(self, plain: Any, losses: Iterable[Tensor], floor_db: float) -> None:
        """`losses` are those of the first batch's sequences."""
        weights = _checked_weights(plain)
        parts = [
            (loss.detach(), *map(_sample, torch.autograd.grad(loss, [*weights.values()])))
            for loss in losses
        ]
        loss, *gradients = (torch.stack(each).mean(0) for each in zip(*parts, strict=True))
        self._loss, self._floor_db = float(loss), floor_db
        self._expected = dict(zip(weights, gradients, strict=True))
        self._weights: dict[str, Tensor] = {}
        self._before: dict[str, Tensor] = {}
        self._gradients: dict[str, Tensor] = {}
        self._hooks: list[RemovableHandle] = []

    def watch(self, model: torch.nn.Module) -> None:
        """Hooks catch the gradients, which an optimizer may free during the backward pass."""
        for name in self._expected:
            weight = self._weights[name] = model.get_parameter(name)
            self._before[name] = _sample(weight)
            self._hooks.append(weight.register_hook(partial(self._note, name)))

    def _note(self, name: str, gradient: Tensor) -> None:
        self._gradients[name] = _sample(gradient)

    def __call__(self, outputs: Outputs) -> Decibels:
        for hook in self._hooks:
            hook.remove()
        loss = float(outputs[0])
        if not abs(loss - self._loss) <= _LOSS_TOLERANCE * self._loss:
            raise WrongResultError(f"the loss is {loss:.4f}, but should be {self._loss:.4f}")
        decibels = [self._check_weight(name) for name in self._expected]
        # The samples would count in the peak.
        for samples in self._expected, self._before, self._gradients:
            samples.clear()
        return {"worst dW": min(decibels)}

    def _check_weight(self, name: str) -> float:
        if name not in self._gradients:
            raise WrongResultError(f"{name} got no gradient")
        gradient, expected = self._gradients[name], self._expected[name]
        decibels = check_whole(f"the gradient of {name}", gradient, expected, self._floor_db)
        if not ((_sample(self._weights[name]) - self._before[name]) * gradient).sum() < 0:
            raise WrongResultError(f"{name} didn't move against its gradient")
        return decibels
