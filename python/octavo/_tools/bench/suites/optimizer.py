"""`optim.AdamW`'s step alone on a Llama's parameters, beside PyTorch's fused AdamW."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from octavo._tools.bench.suite import (
    GIGABYTES,
    Case,
    Contender,
    Decibels,
    Series,
    Shape,
    Suite,
    Trial,
    WrongResultError,
)
from octavo._tools.bench.timers import Outputs, WallClock
from octavo.optim import AdamW
from octavo.optim._layout import state_bytes

_OURS, _PEER = "octavo", "torch fused"
_DTYPE = torch.bfloat16
_AXES = ("layers", "width", "hidden", "vocabulary")
_QUERIES_PER_KEY = 4
_LEARNING_RATE = 1e-4
# At each end of each parameter.
_CHECKED_ELEMENTS = 4096
_MIN_DECIBELS = 15


def _parameter_shapes(shape: Shape) -> list[Shape]:
    layers, width, hidden, vocabulary = shape
    attention = [(width, width), (-(-width // _QUERIES_PER_KEY), width)] * 2
    layer = [*attention, (hidden, width), (hidden, width), (width, hidden), (width,), (width,)]
    return [(vocabulary, width), *layer * layers, (width,), (vocabulary, width)]


def _moved_bytes(shape: Shape) -> int:
    """A weight and Octavo's state are read and written, and a gradient is read."""
    return sum(
        3 * _DTYPE.itemsize * math.prod(each) + 2 * state_bytes(each)
        for each in _parameter_shapes(shape)
    )


def _ends(tensor: Tensor) -> tuple[Tensor, Tensor]:
    elements = tensor.detach().view(-1)
    return elements[:_CHECKED_ELEMENTS], elements[-_CHECKED_ELEMENTS:]


def _trial(make: Callable[..., torch.optim.Optimizer], shape: Shape, device: torch.device) -> Trial:
    draw = partial(torch.randn, dtype=_DTYPE, device=device)
    weights = [draw(each).requires_grad_() for each in _parameter_shapes(shape)]
    gradients = [draw(weight.shape) for weight in weights]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient
    optimizer = make(weights, lr=_LEARNING_RATE)

    def step() -> Outputs:
        optimizer.step()
        return tuple(weights)

    def check(_: Outputs) -> Decibels:
        """Under a constant gradient, Adam moves a weight against it by the learning rate."""
        ends = [end for weight in weights for end in _ends(weight)]
        for end in ends:
            end.zero_()
        step()
        signs = (end.sign() for gradient in gradients for end in _ends(gradient))
        errors = (
            end.float() / _LEARNING_RATE + sign for end, sign in zip(ends, signs, strict=True)
        )
        noise = torch.stack([error.square().mean() for error in errors]).max()
        decibels = -10 * float(noise.log10())
        if not decibels >= _MIN_DECIBELS:
            raise WrongResultError(f"an update is at {decibels:.1f} dB, below {_MIN_DECIBELS}")
        return {"update": decibels}

    return Trial([step], check, can_poison=False)


def _cases(shape: Shape, device: torch.device, *, has_peer: bool) -> Iterator[Case]:
    fused = partial(torch.optim.AdamW, fused=True)
    ours = Contender(_OURS, partial(_trial, AdamW, shape, device))
    peer = Contender(_PEER, partial(_trial, fused, shape, device), peer=True)
    yield Case(shape, _moved_bytes(shape), [ours, peer] if has_peer else [ours], _DTYPE)


def _series(name: str, gpu_shapes: list[Shape], *, has_peer: bool) -> Series:
    return Series(
        name=name,
        axes=_AXES,
        gpu_shapes=gpu_shapes,
        cpu_shapes=[(2, 256, 896, 512)],
        cases=partial(_cases, has_peer=has_peer),
        gpu_timer=WallClock,
        # Several steps, so that the host prepares one while the device runs the one before.
        gpu_turn_seconds=0.25,
        comparisons=[(_OURS, _PEER)] if has_peer else [],
        memory_bound=True,
    )


SUITE = Suite(
    "optimizer",
    [
        _series("llama-3-8b", [(32, 4096, 14336, 128256)], has_peer=False),
        # Both contenders' tensors fit 80 GB with a quarter of the layers.
        _series(
            "beside-torch", [(8, 4096, 14336, 128256), (16, 2048, 8192, 128256)], has_peer=True
        ),
    ],
    GIGABYTES,
)
