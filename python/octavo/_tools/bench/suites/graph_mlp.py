"""The series of `graph` that times an MLP with delayed scaling, beside Inductor and beside bf16."""

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from octavo import graph
from octavo._tools.bench.compiling import compile_beside_others, compile_with_rewriter
from octavo._tools.bench.reference import check_if_long
from octavo._tools.bench.saved_memory import saved_bytes
from octavo._tools.bench.suite import Case, Contender, Decibels, Series, Shape, Trial
from octavo._tools.bench.timers import Outputs, WallClock
from octavo._tools.delayed_linear import PRODUCTS_IN_A_STEP, use_delayed_linears

OCTAVO, INDUCTOR, BF16 = "octavo", "inductor", "bf16"

_OUTPUTS = ("Y", "dX", "dW up", "db up", "dW down", "db down")
# The worst gradient has about 21 dB in FP8, and 48 in bf16.
_FLOORS_DB = {OCTAVO: 18, INDUCTOR: 18, BF16: 35}

Forward = Callable[[nn.Module, Tensor], Outputs]


def _forward(mlp: nn.Module, x: Tensor) -> Outputs:
    return (mlp(x),)


def _step(forward: Forward, mlp: nn.Module, x: Tensor, incoming: Tensor) -> Outputs:
    (y,) = forward(mlp, x)
    return y.detach(), *torch.autograd.grad(y, [x, *mlp.parameters()], incoming)


def compiled(name: str, mlp: nn.Module, x: Tensor) -> Forward:
    """On a CPU, Inductor would compile for minutes what is then only emulated."""
    if x.is_cpu:
        return graph.rewrite(_forward, (mlp, x), strict=True) if name == OCTAVO else _forward
    return compile_with_rewriter(_forward) if name == OCTAVO else compile_beside_others(_forward)


def trial(name: str, shape: Shape, device: torch.device) -> Trial:
    tokens, width, hidden = shape
    layer = partial(nn.Linear, dtype=torch.bfloat16, device=device)
    mlp = nn.Sequential(layer(width, hidden), nn.GELU(), layer(hidden, width))
    x, incoming = (torch.randn(tokens, width, device=device).bfloat16() for _ in range(2))
    exact = copy.deepcopy(mlp).float()
    x.requires_grad_()
    if name != BF16:
        use_delayed_linears(mlp)
        # Fills the histories, so that only the graph of every later step is compiled.
        _step(_forward, mlp, x, incoming)
    forward = compiled(name, mlp, x)
    step = partial(_step, forward, mlp, x, incoming)

    def check(outputs: Outputs) -> Decibels:
        expected = _step(_forward, exact, x.detach().float().requires_grad_(), incoming.float())
        decibels: Decibels = {}
        for label, result, wanted in zip(_OUTPUTS, outputs, expected, strict=True):
            decibels |= check_if_long(min(shape), label, result, wanted, _FLOORS_DB[name])
        return decibels

    # Compiles before the hooks that count the memory are set.
    step()
    saved = saved_bytes(partial(forward, mlp, x), mlp.parameters())
    return Trial([step], check, saved_bytes=saved, can_poison=False)


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    contenders = [
        Contender(name, partial(trial, name, shape, device), peer=name != OCTAVO)
        for name in _FLOORS_DB
    ]
    yield Case(shape, 2 * PRODUCTS_IN_A_STEP * 2 * math.prod(shape), contenders)


SERIES = Series(
    name="mlp",
    axes=("tokens", "width", "hidden"),
    gpu_shapes=[(16384, 4096, 14336)],
    cpu_shapes=[(128, 64, 256)],
    cases=_cases,
    comparisons=[(OCTAVO, BF16), (OCTAVO, INDUCTOR)],
    gpu_timer=WallClock,
)
