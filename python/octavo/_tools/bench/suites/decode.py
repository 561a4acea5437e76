"""Frozen weights beside bf16: a layer with few tokens, Llama layers forward, and a LoRA step."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from torch.nn import Linear, Module

from octavo import freeze
from octavo._layers.weight import BLOCK
from octavo._tools.bench import llama
from octavo._tools.bench.precisions import to_bf16
from octavo._tools.bench.reference import check_close, check_product
from octavo._tools.bench.suite import Case, Contender, Decibels, Series, Shape, Suite, Trial
from octavo._tools.bench.timers import GraphReplay, Outputs, WallClock, input_sets

Adapt = Callable[[Module], Module]

LORA_RANK = 16
_FROZEN: dict[str, Adapt] = {
    "octavo row": partial(freeze, granularity="row"),
    "octavo tensor": partial(freeze, granularity="tensor"),
    "octavo block": partial(freeze, granularity=BLOCK),
}
# For bf16, then for FP8.
_PRODUCT_FLOORS_DB = 40, 27
_MODEL_FLOORS_DB = 25, 10


def _layer_trial(adapt: Adapt, floor_db: float, shape: Shape, device: torch.device) -> Trial:
    tokens, in_features, out_features = shape
    x = torch.randn(tokens, in_features, dtype=torch.bfloat16, device=device)
    # Twice the usual number of input sets: part of a weight larger than L2 could stay cached.
    count = 2 * input_sets(in_features * out_features, device)
    layers = [Linear(in_features, out_features, False, device, x.dtype) for _ in range(count)]
    weight = llama.randomized(layers[0]).get_parameter("weight").detach()

    @torch.no_grad()
    def call(layer: Module) -> Outputs:
        return (layer(x),)

    def check(outputs: Outputs) -> Decibels:
        return {"Y": check_product("Y", outputs[0], x, weight.mT, floor_db)}

    return Trial([partial(call, adapt(layer)) for layer in layers], check)


def _forward_trial(adapt: Adapt, floor_db: float, shape: Shape, device: torch.device) -> Trial:
    stack, inputs = llama.build(shape, device)
    expected = llama.float32_passes(stack, inputs)[0]
    stack = adapt(stack)

    @torch.no_grad()
    def call() -> Outputs:
        return (llama.forward(stack, inputs),)

    def check(outputs: Outputs) -> Decibels:
        return {"Y": check_close("Y", outputs[0], expected, floor_db)}

    return Trial([call], check, can_poison=False)


def _with_adapters(stack: Module) -> Module:
    """Adds seeded LoRA adapters. Neither matrix starts at zero, so that both get a gradient."""
    peft = import_module("peft")
    names = {
        name.rpartition(".")[2] for name, each in stack.named_modules() if isinstance(each, Linear)
    }
    config = peft.LoraConfig(r=LORA_RANK, target_modules=sorted(names), init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        adapted: Module = peft.inject_adapter_in_model(config, stack)
    return adapted


def _lora_trial(adapt: Adapt, floor_db: float, shape: Shape, device: torch.device) -> Trial:
    stack, inputs = llama.build(shape, device)
    expected = llama.float32_passes(_with_adapters(copy.deepcopy(stack)), inputs)
    stack = _with_adapters(adapt(stack))
    trained = [inputs.x, *(each for each in stack.parameters() if each.requires_grad)]

    def step() -> Outputs:
        y = llama.forward(stack, inputs)
        return y.detach(), *torch.autograd.grad(y, trained, inputs.gradient)

    def check(outputs: Outputs) -> Decibels:
        names = "Y", "dX", *("an adapter's gradient" for _ in trained[1:])
        y, x_gradient, *others = (
            check_close(*output, floor_db) for output in zip(names, outputs, expected, strict=True)
        )
        return {"Y": y, "dX": x_gradient, "worst dW": min(others)}

    return Trial([step], check, can_poison=False)


def _contenders(
    trial: Callable[..., Trial], floors_db: tuple[int, int], names: list[str], *where: object
) -> list[Contender]:
    return [
        *(Contender(name, partial(trial, _FROZEN[name], floors_db[1], *where)) for name in names),
        Contender("bf16", partial(trial, to_bf16, floors_db[0], *where), peer=True),
    ]


def _layer_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    """The work is the weight's bytes in FP8."""
    contenders = _contenders(_layer_trial, _PRODUCT_FLOORS_DB, list(_FROZEN), shape, device)
    yield Case(shape, shape[1] * shape[2], contenders)


_IN_MODELS = ["octavo row", "octavo block"]


def _model_cases(
    trial: Callable[..., Trial], products: int, shape: Shape, device: torch.device
) -> Iterator[Case]:
    """Cases of frozen Llama layers, which run only `products` of a trained layer's three."""
    llama.check_width(shape[2])
    contenders = _contenders(trial, _MODEL_FLOORS_DB, _IN_MODELS, shape, device)
    yield Case(shape, llama.operations(shape) * products // 3, contenders)


_LAYER = Series(
    name="layer",
    axes=("tokens", "in", "out"),
    gpu_shapes=[(tokens, 8192, 8192) for tokens in (1, 16, 64)],
    cpu_shapes=[(1, 256, 256), (16, 256, 256)],
    cases=_layer_cases,
    comparisons=[(name, "bf16") for name in _FROZEN],
    gpu_timer=GraphReplay,
    memory_bound=True,
)
_FORWARD = Series(
    name="forward",
    axes=("batch", "length", "width", "hidden"),
    gpu_shapes=[(4, 2048, 4096, 14336)],
    cpu_shapes=[(2, 32, 256, 512)],
    cases=partial(_model_cases, _forward_trial, 1),
    comparisons=[(name, "bf16") for name in _IN_MODELS],
    gpu_timer=WallClock,
    needs="transformers",
)
SUITE = Suite(
    "decode",
    [
        _LAYER,
        replace(_LAYER, name="eager-layer", gpu_timer=WallClock),
        _FORWARD,
        replace(_FORWARD, name="lora", cases=partial(_model_cases, _lora_trial, 2), needs="peft"),
    ],
)
