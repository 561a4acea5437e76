"""Times a block with the harness of `octavo bench`, the way that its `linear` suite does."""

from collections.abc import Sequence
from dataclasses import astuple
from functools import partial

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleList, Parameter
from torch.nn.functional import silu

import octavo
from calibration.measurements import BF16, Block, Experts, GroupedLayer, Subject
from octavo._tools.bench.harness import measure
from octavo._tools.bench.reference import check_close
from octavo._tools.bench.routed_experts import experts_case
from octavo._tools.bench.suite import Case, Contender, Decibels, Trial
from octavo._tools.bench.suites.grouped_layer import balanced_case
from octavo._tools.bench.suites.linear import layer_case, layer_count
from octavo._tools.bench.timers import SHORT_TURN_SECONDS, SHORTEST_TURN_SECONDS, Outputs, WallClock

_EPSILON = 1e-6
_CHECKED_ROWS = 64
# A gradient passes through three FP8 products, and keeps about 20 dB.
_FLOOR_DB = 15


class RmsNorm(Module):
    """As transformers writes it."""

    def __init__(self, features: int, device: torch.device) -> None:
        super().__init__()
        self.weight = Parameter(torch.ones(features, dtype=torch.bfloat16, device=device))
        self.epsilon = _EPSILON

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        inverse_rms = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.epsilon)
        return self.weight * (wide * inverse_rms).to(x.dtype)


class BlockModule(Module):
    """In a recipe it is converted, so that the host's time includes finding the block."""

    def __init__(self, block: Block, method: str, device: torch.device) -> None:
        super().__init__()
        self.is_gated = block.gated
        sizes = [(block.features, width) for width in block.widths]
        if block.gated:
            sizes = [sizes[0], sizes[0], sizes[0][::-1]]
        self.layers = ModuleList(Linear(*size, False, device, torch.bfloat16) for size in sizes)
        self.norm = RmsNorm(block.features, device) if block.normalized else None
        if method != BF16:
            octavo.convert(self, method, force=True)

    def forward(self, x: Tensor) -> Outputs:
        x = x if self.norm is None else self.norm(x)
        if not self.is_gated:
            return tuple(layer(x) for layer in self.layers)
        gate, up, down = self.layers
        return (down(silu(gate(x)) * up(x)),)


def _trial(block: Block, method: str, device: torch.device) -> Trial:
    normal = partial(torch.randn, block.tokens, dtype=torch.bfloat16, device=device)
    count = layer_count(block.shape, device)
    copies = [BlockModule(block, method, device) for _ in range(count)]
    inputs = [normal(block.features, requires_grad=True) for _ in copies]
    leaves = [*inputs, *(parameter for each in copies for parameter in each.parameters())]
    out_widths = (block.features,) if block.gated else block.widths
    incoming = [normal(width) for _ in copies for width in out_widths]

    def step() -> Outputs:
        outputs = [y for each, x in zip(copies, inputs, strict=True) for y in each(x)]
        return outputs[0], torch.autograd.grad(outputs, leaves, incoming)[0]

    def check(outputs: Outputs) -> Decibels:
        rows = slice(None, None, max(block.tokens // _CHECKED_ROWS, 1))
        x = inputs[0][rows].detach().requires_grad_()
        with octavo.disabled(copies[0]):
            expected = copies[0](x)
        gradients = [gradient[rows] for gradient in incoming[: len(expected)]]
        (x_gradient,) = torch.autograd.grad(expected, x, gradients)
        return {
            "Y": check_close("Y", outputs[0][rows], expected[0].float(), _FLOOR_DB),
            "dX": check_close("dX", outputs[1][rows], x_gradient.float(), _FLOOR_DB),
        }

    return Trial([step], check, copies=count)


def time_block(block: Subject, recipes: Sequence[str], device: torch.device) -> dict[str, float]:
    """The seconds that both passes take in bf16 and in each recipe."""
    names = {BF16: BF16} | {recipe: f"octavo {recipe}" for recipe in recipes}
    if isinstance(block, Experts):
        case = experts_case(block.sizes, device, recipes, block.fused)
    elif isinstance(block, GroupedLayer):
        case = balanced_case(astuple(block), device, recipes)
    elif block.is_plain_layer:
        case = layer_case(block.shape, device, recipes)
    else:
        contenders = [
            Contender(names[each], partial(_trial, block, each, device)) for each in names
        ]
        case = Case(block.shape, 0, contenders)
    turn_seconds = SHORT_TURN_SECONDS if isinstance(block, Block) else SHORTEST_TURN_SECONDS
    result = measure(case, device, WallClock, turn_seconds)
    if result.left_out:
        raise RuntimeError(f"bf16 at {block}: {result.left_out[BF16]}")
    return {method: result.timings[name].median for method, name in names.items()}
