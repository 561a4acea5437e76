"""A linear layer's forward and backward in eager mode, beside bf16 and torchao."""

import math
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch.nn import Linear, Module

from octavo._tools.bench.precisions import to_bf16, to_octavo, to_torchao
from octavo._tools.bench.reference import check_product
from octavo._tools.bench.suite import Case, Contender, Decibels, Series, Shape, Suite, Trial
from octavo._tools.bench.timers import Outputs, WallClock

# A layer whose products have at most this many multiply-adds takes a GPU under a millisecond.
_MAX_HOST_BOUND_WORK = 2**37

_BF16_FLOOR_DB = 40
# Normal data has 28.5 dB in a product of two e4m3 operands, and 24.5 if one is e5m2.
_RECIPE_FLOORS_DB = {"rowwise": 27, "tensorwise": 23, "blockwise": 27}
_TORCHAO_RECIPES = ("rowwise", "tensorwise")


def layer_count(shape: Shape, device: torch.device) -> int:
    """How many layers share one call of autograd, as they do in a model.

    That call can take 600 us, so it is spread over more layers where they are host-bound.
    """
    return 16 if device.type == "cuda" and math.prod(shape) <= _MAX_HOST_BOUND_WORK else 4


def _trial(
    adapt: Callable[[Linear], Module], floor_db: float, shape: Shape, device: torch.device
) -> Trial:
    """Square layers form a chain. Others can't, and stand side by side with inputs of their own."""
    tokens, in_features, out_features = shape
    new_layer = partial(Linear, bias=False, dtype=torch.bfloat16, device=device)
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    count = layer_count(shape, device)
    layers = [adapt(new_layer(in_features, out_features)) for _ in range(count)]
    weights = [layer.get_parameter("weight") for layer in layers]
    for weight in weights:
        torch.nn.init.normal_(weight, std=in_features**-0.5)
    chains = [layers] if in_features == out_features else [[layer] for layer in layers]
    inputs = [normal(tokens, in_features, requires_grad=True) for _ in chains]
    incoming = [normal(tokens, out_features) for _ in chains]

    def step() -> Outputs:
        """The last layer's input, and its three products."""
        outputs = []
        for chain, y in zip(chains, inputs, strict=True):
            for layer in chain:
                x, y = y, layer(y)
            outputs.append(y)
        *_, weight_gradient, x_gradient = torch.autograd.grad(
            outputs, [*inputs, *weights, x], incoming
        )
        return x.detach(), y.detach(), x_gradient, weight_gradient

    def check(outputs: Outputs) -> Decibels:
        x, *results = outputs
        w, g = weights[-1], incoming[-1]
        products = {"Y": (x, w.mT), "dX": (g, w), "dW": (g.mT, x)}
        return {
            name: check_product(name, result, a, b, floor_db)
            for (name, (a, b)), result in zip(products.items(), results, strict=True)
        }

    return Trial([step], check, copies=count)


def layer_case(
    shape: Shape, device: torch.device, recipes: Iterable[str], torchao_recipes: Iterable[str] = ()
) -> Case:
    """A case that times each of `recipes`, and bf16."""

    def in_fp8(adapt: Callable[[str, Module], Module], recipe: str) -> Callable[[], Trial]:
        return partial(_trial, partial(adapt, recipe), _RECIPE_FLOORS_DB[recipe], shape, device)

    contenders = [
        *(Contender(f"octavo {recipe}", in_fp8(to_octavo, recipe)) for recipe in recipes),
        *(
            Contender(f"torchao {recipe}", in_fp8(to_torchao, recipe), peer=True)
            for recipe in torchao_recipes
        ),
        Contender("bf16", partial(_trial, to_bf16, _BF16_FLOOR_DB, shape, device), peer=True),
    ]
    return Case(shape, 3 * 2 * math.prod(shape), contenders)


_SERIES = Series(
    axes=("tokens", "in", "out"),
    gpu_shapes=[(4096, 4096, 4096), (16384, 2048, 2048), (8192, 8192, 8192), (16384, 4096, 14336)],
    cpu_shapes=[(64, 128, 128), (128, 64, 256)],
    cases=lambda shape, device: [layer_case(shape, device, _RECIPE_FLOORS_DB, _TORCHAO_RECIPES)],
    comparisons=[
        *((f"octavo {recipe}", "bf16") for recipe in _RECIPE_FLOORS_DB),
        *((f"octavo {recipe}", f"torchao {recipe}") for recipe in _TORCHAO_RECIPES),
    ],
    gpu_timer=WallClock,
)
SUITE = Suite("linear", [_SERIES])
