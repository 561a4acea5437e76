"""The series of `sparse` that times `nn.SparseMLP`, beside itself in dense FP8 and beside bf16."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from octavo import nn, quantize
from octavo._layers.plain_sparsity import SquaredReluMLP, prune
from octavo._tools.bench.cast_reference import real_values
from octavo._tools.bench.reference import check_if_long
from octavo._tools.bench.saved_memory import saved_bytes
from octavo._tools.bench.suite import Case, Contender, Decibels, Series, Shape, Trial
from octavo._tools.bench.timers import SHORT_TURN_SECONDS, Outputs, WallClock

SPARSE, DENSE, BF16 = "octavo sparse", "octavo dense", "bf16"

# The share of zeros among the activations of an untrained layer, and of a trained one.
_ZERO_SHARES = (0.5, 0.9)
# A product of this many multiply-adds makes a step so long that autograd's fixed cost vanishes.
_AMPLE_WORK = 2**39
_MAX_COPIES = {"cuda": 8, "cpu": 2}

_FLOORS_DB = {SPARSE: 20, DENSE: 20, BF16: 35}
# The reference doesn't prune along tokens.
_PRUNED_WEIGHT_GRADIENT_FLOOR_DB = 12


@dataclass(frozen=True)
class Task:
    shape: Shape
    device: torch.device
    zero_share: float
    with_backward: bool


class Data(NamedTuple):
    x: Tensor
    up: Tensor
    down: Tensor
    incoming: Tensor


def _shift(zero_share: float, width: int) -> float:
    """Added to x and taken from up's weight, this makes that share of up's outputs negative.

    They then have a mean of -s² √width and a variance of 1 + 2 s².
    """
    square = NormalDist().inv_cdf(zero_share) ** 2
    return math.sqrt((square + math.sqrt(square * (square + width))) / width)


def draw(task: Task, seed: int) -> Data:
    """The card's speed depends on the zeros, so every contender gets the same numbers."""
    tokens, width, hidden = task.shape
    generator = torch.Generator(task.device).manual_seed(seed)
    normal = partial(torch.randn, generator=generator, device=task.device)
    shift = _shift(task.zero_share, width)
    return Data(
        x=(normal(tokens, width) + shift).bfloat16(),
        up=((normal(hidden, width) - shift) / math.sqrt(width)).bfloat16(),
        down=(normal(width, hidden) / math.sqrt(hidden)).bfloat16(),
        incoming=normal(tokens, width).bfloat16(),
    )


def _build(name: str, data: Data) -> Module:
    sizes = data.down.shape[0], data.down.shape[1]
    with torch.device("meta"):
        mlp = (
            SquaredReluMLP(*sizes) if name == BF16 else nn.SparseMLP(*sizes, sparse=name == SPARSE)
        )
    mlp.load_state_dict({"up_proj.weight": data.up, "down_proj.weight": data.down}, assign=True)
    return mlp


@torch.no_grad()
def _expected(name: str, data: Data) -> Iterator[tuple[str, Tensor]]:
    """The float32 reference. Up to the pruning it rounds as the contender, to prune alike."""
    x, up, down, incoming = (tensor.float() for tensor in data)
    if name != BF16:
        x, up = (real_values(quantize(tensor, power_of_two=True)) for tensor in (x, up))
    rectified = (x @ up.mT).bfloat16().relu()
    rectified = (prune(rectified) if name == SPARSE else rectified).float()
    yield "Y", rectified.square() @ down.mT
    hidden_gradient = (incoming @ down) * 2 * rectified
    yield "dX", hidden_gradient @ up
    yield "dW up", hidden_gradient.mT @ x
    yield "dW down", incoming.mT @ rectified.square()


def trial(name: str, task: Task) -> Trial:
    """Small MLPs stand side by side with data of their own, and the first is checked."""
    count = min(math.ceil(_AMPLE_WORK / math.prod(task.shape)), _MAX_COPIES[task.device.type])
    copies = [draw(task, seed) for seed in range(count)]
    mlps = [_build(name, data) for data in copies]
    inputs = [data.x.requires_grad_() for data in copies]
    leaves = [leaf for x, mlp in zip(inputs, mlps, strict=True) for leaf in (x, *mlp.parameters())]

    def step() -> Outputs:
        with torch.set_grad_enabled(task.with_backward):
            outputs = [mlp(x) for x, mlp in zip(inputs, mlps, strict=True)]
        if not task.with_backward:
            return (outputs[0],)
        gradients = torch.autograd.grad(outputs, leaves, [data.incoming for data in copies])
        return outputs[0].detach(), *gradients[:3]

    def check(outputs: Outputs) -> Decibels:
        decibels: Decibels = {}
        for result, (label, expected) in zip(outputs, _expected(name, copies[0]), strict=False):
            is_pruned_again = name == SPARSE and label.startswith("dW")
            floor_db = _PRUNED_WEIGHT_GRADIENT_FLOOR_DB if is_pruned_again else _FLOORS_DB[name]
            decibels |= check_if_long(min(task.shape), label, result, expected, floor_db)
        return decibels

    forward = partial(mlps[0], inputs[0])
    saved = saved_bytes(forward, mlps[0].parameters()) if task.with_backward else None
    return Trial([step], check, copies=count, saved_bytes=saved)


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    for passes, products in ("fwd", 2), ("fwd+bwd", 6):
        for zero_share in _ZERO_SHARES:
            task = Task(shape, device, zero_share, with_backward=products > 2)
            contenders = [
                Contender(name, partial(trial, name, task), peer=name == BF16)
                for name in _FLOORS_DB
            ]
            variant = f"{passes} {zero_share:.0%} zeros"
            yield Case(shape, products * 2 * math.prod(shape), contenders, variant=variant)


SERIES = Series(
    name="mlp",
    axes=("tokens", "width", "hidden"),
    gpu_shapes=[(tokens, 4096, 16384) for tokens in (1024, 4096, 16384)],
    cpu_shapes=[(128, 64, 256)],
    cases=_cases,
    comparisons=[(SPARSE, DENSE), (SPARSE, BF16), (DENSE, BF16)],
    gpu_timer=WallClock,
    gpu_turn_seconds=SHORT_TURN_SECONDS,
)
