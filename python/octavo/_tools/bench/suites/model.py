"""Two Llama layers, forward and backward, eager and compiled, beside bf16 and torchao."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.nn import Module

from octavo._tools.bench import llama
from octavo._tools.bench.architectures import Architecture
from octavo._tools.bench.compiling import compile_beside_others, fill_cache
from octavo._tools.bench.precisions import to_bf16, to_octavo_as_users_would, to_torchao
from octavo._tools.bench.reference import check_close
from octavo._tools.bench.saved_memory import saved_bytes
from octavo._tools.bench.suite import Case, Contender, Decibels, Series, Shape, Suite, Trial
from octavo._tools.bench.timers import Outputs, WallClock

# The worst gradient has about 37 dB in bf16, and 16 in FP8.
_BF16_FLOOR_DB = 25
_FP8_FLOOR_DB = 10


@dataclass(frozen=True)
class Task:
    shape: Shape
    device: torch.device
    adapt: Callable[[Module], Module]
    floor_db: float
    architecture: Architecture = llama.LLAMA
    layers: int = llama.LAYERS


def trial(task: Task, compiled: bool) -> Trial:
    stack, inputs = llama.build(task.shape, task.device, task.layers, task.architecture)
    names = ["Y", "dX", *(f"the gradient of {name}" for name, _ in stack.named_parameters())]
    expected = list(llama.float32_passes(stack, inputs))
    stack = task.adapt(stack)
    parameters = list(stack.parameters())
    # All layers run one layer's compiled code, for every contender alike.
    run = compile_beside_others(llama.run_layer) if compiled else llama.run_layer
    forward = partial(llama.forward, stack, inputs, run)

    def step() -> Outputs:
        y = forward()
        return y.detach(), *torch.autograd.grad(y, [inputs.x, *parameters], inputs.gradient)

    def check(outputs: Outputs) -> Decibels:
        y, x_gradient, *others = (
            check_close(*output, task.floor_db)
            for output in zip(names, outputs, expected, strict=True)
        )
        return {"Y": y, "dX": x_gradient, "worst dW": min(others)}

    # Compiles before the hooks that count the memory are set.
    step()
    return Trial([step], check, saved_bytes=saved_bytes(forward, parameters), can_poison=False)


def precompile(task: Task) -> None:
    stack, inputs = llama.build(task.shape, task.device, 1, task.architecture)
    (layer,) = task.adapt(stack).children()
    fill_cache(llama.run_layer, layer, inputs.x, inputs.cos, inputs.sin, inputs.mask)


def eager_contender(name: str, task: Task) -> Contender:
    return Contender(f"{name} eager", partial(trial, task, False), peer=name != "octavo")


def compiled_contender(name: str, task: Task) -> Contender:
    prepare, precompilations = partial(trial, task, True), [partial(precompile, task)]
    return Contender(f"{name} compiled", prepare, name != "octavo", precompilations)


def _cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    batch, length, width, _ = shape
    llama.check_width(width)
    ours = partial(to_octavo_as_users_would, batch * length, device)
    tasks = {
        "octavo": Task(shape, device, ours, _FP8_FLOOR_DB),
        "bf16": Task(shape, device, to_bf16, _BF16_FLOOR_DB),
        "torchao rowwise": Task(shape, device, partial(to_torchao, "rowwise"), _FP8_FLOOR_DB),
        "torchao tensorwise": Task(shape, device, partial(to_torchao, "tensorwise"), _FP8_FLOOR_DB),
    }
    contenders = []
    for name, task in tasks.items():
        contenders.append(eager_contender(name, task))
        if device.type == "cuda":
            contenders.append(compiled_contender(name, task))
    yield Case(shape, llama.operations(shape), contenders)


_PEERS = ("bf16", "torchao rowwise", "torchao tensorwise")
_SERIES = Series(
    axes=("batch", "length", "width", "hidden"),
    gpu_shapes=[(4, 2048, 4096, 14336), (4, 2048, 2048, 8192)],
    cpu_shapes=[(2, 32, 256, 512)],
    cases=_cases,
    comparisons=[
        *(("octavo eager", f"{peer} eager") for peer in _PEERS),
        *(("octavo eager", f"{peer} compiled") for peer in _PEERS),
        *(("octavo compiled", f"{peer} compiled") for peer in _PEERS),
    ],
    gpu_timer=WallClock,
    needs="transformers",
)
SUITE = Suite("model", [_SERIES], compilations_per_worker=1)
