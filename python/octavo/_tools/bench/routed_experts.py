"""Experts without a router, as the cost model sees them: the tokens' choices are given."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import linear, silu

from octavo._layers.moe import gated_experts, grouped_linear, routed
from octavo._tools.bench.groups import copy_count
from octavo._tools.bench.mixtures import MIXTRAL, Sizes
from octavo._tools.bench.reference import check_close, check_finite
from octavo._tools.bench.suite import Case, Contender, Decibels, Trial
from octavo._tools.bench.timers import Outputs

Run = Callable[[Module, Tensor, Tensor, Tensor], Tensor]
"""Given transformers' experts, the tokens, their choices and those choices' weights."""

_BF16_FLOOR_DB = 30
# A gradient passes through three FP8 products, and keeps about 20 dB.
_FP8_FLOOR_DB = 15
_CHECKED_TOKENS = 8


def _stacks(experts: Module) -> tuple[Tensor, Tensor]:
    return experts.get_parameter("gate_up_proj"), experts.get_parameter("down_proj")


def _gated(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, dim=-1)
    return silu(gate) * up


def fused_pass(recipe: str, experts: Module, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    return gated_experts(x, *_stacks(experts), choices, weights, activation="silu", recipe=recipe)


def composed_pass(
    recipe: str, experts: Module, x: Tensor, choices: Tensor, weights: Tensor
) -> Tensor:
    gate_up, down = _stacks(experts)

    def layers(rows: Tensor, offsets: Tensor) -> Tensor:
        layer = partial(grouped_linear, offsets=offsets, recipe=recipe)
        return layer(_gated(layer(rows, gate_up)), down)

    return routed(x, choices, weights, len(down), layers)


def _expert_passes(experts: Module, expert: int, x: Tensor, incoming: Tensor) -> Outputs:
    """In float32: one expert's output, and the gradients of its input and of its two weights."""
    x, gate_up, down = (
        tensor.detach().float().requires_grad_()
        for tensor in (x, *(stack[expert] for stack in _stacks(experts)))
    )
    y = linear(_gated(linear(x, gate_up)), down)
    return y.detach(), *torch.autograd.grad(y, [x, gate_up, down], incoming)


def _check(experts: Module, inputs: Outputs, outputs: Outputs, floor_db: float) -> Decibels:
    """Checks a sample of the tokens, and the weight gradients of one expert."""
    x, choices, weights, incoming = (tensor.detach() for tensor in inputs)
    for name, result in zip(("Y", "dX", "dW", "dW"), outputs, strict=True):
        check_finite(name, result)

    def passes(expert: int, tokens: slice) -> tuple[Tensor, Tensor, Outputs]:
        rows, places = (choices[tokens] == expert).nonzero().unbind(1)
        weight = weights[tokens][rows, places, None].float()
        gradient = incoming[tokens][rows] * weight
        return rows, weight, _expert_passes(experts, expert, x[tokens][rows], gradient)

    sample = slice(None, None, max(len(x) // _CHECKED_TOKENS, 1))
    y, x_gradient = torch.zeros(2, *x[sample].shape, device=x.device)
    for expert in choices[sample].unique().tolist():
        rows, weight, (own_y, own_x_gradient, _, _) = passes(expert, sample)
        y[rows] += weight * own_y
        x_gradient[rows] += own_x_gradient
    expert = int(choices[-1, -1])
    weight_gradients = zip(outputs[2:], passes(expert, slice(None))[2][2:], strict=True)
    return {
        "Y": check_close("Y", outputs[0][sample], y, floor_db),
        "dX": check_close("dX", outputs[1][sample], x_gradient, floor_db),
        "dW": min(
            check_close("dW", got[expert], wanted, floor_db) for got, wanted in weight_gradients
        ),
    }


def trial(run: Run, floor_db: float, sizes: Sizes, device: torch.device) -> Trial:
    normal = partial(torch.randn, sizes.tokens, dtype=torch.bfloat16, device=device)
    choices = torch.rand(sizes.tokens, sizes.experts, device=device).topk(sizes.top).indices
    config = MIXTRAL.config(sizes, "grouped_mm")
    copies = range(copy_count(sizes.rows, sizes.experts, sizes.weights_each, device))
    modules = [MIXTRAL.build("Experts", config, device) for _ in copies]
    inputs = [normal(sizes.width, requires_grad=True) for _ in copies]
    # Routing weights in float32, as some routers give, would slow transformers' code down.
    weights = [normal(sizes.top).softmax(-1).requires_grad_() for _ in copies]
    incoming = [normal(sizes.width) for _ in copies]
    leaves = [leaf for i in copies for leaf in (inputs[i], *_stacks(modules[i]), weights[i])]

    def step() -> Outputs:
        outputs = [run(modules[i], inputs[i], choices, weights[i]) for i in copies]
        return outputs[0].detach(), *torch.autograd.grad(outputs, leaves, incoming)[:3]

    def check(outputs: Outputs) -> Decibels:
        return _check(modules[0], (inputs[0], choices, weights[0], incoming[0]), outputs, floor_db)

    return Trial([step], check, copies=len(copies), can_poison=False)


def experts_case(
    sizes: Sizes, device: torch.device, recipes: Iterable[str], fused: bool = True
) -> Case:
    """A case that times each of `recipes`, and transformers' "grouped_mm" in bf16."""
    ours = fused_pass if fused else composed_pass
    contenders = [
        Contender(
            f"octavo {name}", partial(trial, partial(ours, name), _FP8_FLOOR_DB, sizes, device)
        )
        for name in recipes
    ]
    plain = partial(trial, Module.__call__, _BF16_FLOOR_DB, sizes, device)
    return Case(sizes, sizes.operations, [*contenders, Contender("bf16", plain, peer=True)])
