"""Whether `convert` is never slower: layers of all sizes, and a model that is far too small."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch.nn import Linear, Module, ReLU, Sequential
from torch.nn.functional import linear, mse_loss

from octavo._tools.bench.precisions import to_bf16, to_octavo_where_it_gains
from octavo._tools.bench.reference import check_close
from octavo._tools.bench.suite import Case, Contender, Decibels, Series, Shape, Suite, Trial
from octavo._tools.bench.suites.linear import layer_case
from octavo._tools.bench.timers import SHORT_TURN_SECONDS, Outputs, WallClock

TAKEN, FORCED = "taken by convert", "forced"
_WIDTHS = [2**power for power in range(8, 14)]
_TOKENS = [2**power for power in range(8, 16)]
# Two FP8 products in a row have 25 dB.
_MLP_FLOOR_DB = 20


def _is_taken(shape: Shape) -> bool:
    tokens, in_features, out_features = shape
    layer = Linear(in_features, out_features, bias=False, device="meta")
    return type(to_octavo_where_it_gains(tokens, layer)) is not Linear


def _layer_series(name: str, taken: bool) -> Series:
    def cases(shape: Shape, device: torch.device) -> Iterator[Case]:
        if _is_taken(shape) == taken:
            yield layer_case(shape, device, ["rowwise"])

    return Series(
        name=name,
        axes=("tokens", "in", "out"),
        gpu_shapes=[(tokens, width, width) for width in _WIDTHS for tokens in _TOKENS],
        cpu_shapes=[(tokens, width, width) for width in (64, 128) for tokens in (32, 64)],
        cases=cases,
        comparisons=[("octavo rowwise", "bf16")],
        gpu_timer=WallClock,
        gpu_turn_seconds=SHORT_TURN_SECONDS,
    )


def _mlp_trial(adapt: Callable[[Module], Module], shape: Shape, device: torch.device) -> Trial:
    tokens, width, hidden = shape
    new_layer = partial(Linear, dtype=torch.bfloat16, device=device)
    up, down = new_layer(width, hidden), new_layer(hidden, width)
    model = adapt(Sequential(up, ReLU(), down))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    x, target = torch.randn(2, tokens, width, dtype=torch.bfloat16, device=device)

    def step() -> Outputs:
        # The update comes first, so that the check sees the weights that gave the output.
        optimizer.step()
        optimizer.zero_grad()
        y = model(x)
        mse_loss(y, target).backward()
        return (y.detach(),)

    def check(outputs: Outputs) -> Decibels:
        inner = linear(x.float(), up.weight.float(), up.bias.float()).relu()
        expected = linear(inner, down.weight.float(), down.bias.float())
        return {"Y": check_close("Y", outputs[0], expected, _MLP_FLOOR_DB)}

    return Trial([step], check)


def _mlp_cases(shape: Shape, device: torch.device) -> Iterator[Case]:
    ours = partial(_mlp_trial, partial(to_octavo_where_it_gains, shape[0]), shape, device)
    plain = partial(_mlp_trial, to_bf16, shape, device)
    # The input needs no gradient, which leaves five products.
    operations = 5 * 2 * math.prod(shape)
    yield Case(shape, operations, [Contender("octavo", ours), Contender("bf16", plain, peer=True)])


_MLP_SERIES = Series(
    name="two-layer MLP",
    axes=("tokens", "in", "out"),
    gpu_shapes=[(8192, 32, 32)],
    cpu_shapes=[(64, 32, 32)],
    cases=_mlp_cases,
    comparisons=[("octavo", "bf16")],
    gpu_timer=WallClock,
)
SUITE = Suite("grid", [_layer_series(TAKEN, True), _layer_series(FORCED, False), _MLP_SERIES])
